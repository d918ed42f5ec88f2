#include "fwdgrad/experiments/trainer.h"

#include <bit>

#include "fwdgrad/optim/adam.h"
#include "fwdgrad/optim/momentum.h"
#include "fwdgrad/optim/sgd.h"

namespace fwdgrad::detail {
namespace {

std::unique_ptr<torch::optim::Optimizer> make_optimizer(const Protocol& protocol, double rate,
                                                        const Mlp& model) {
  if (protocol.optimizer == OptimizerKind::kMomentum) {
    return std::make_unique<optim::Momentum>(model->parameters(),
                                             optim::MomentumOptions(rate).beta(protocol.beta));
  }
  if (protocol.optimizer == OptimizerKind::kAdam) {
    return std::make_unique<optim::Adam>(model->parameters(), rate);
  }
  return std::make_unique<optim::SGD>(model->parameters(), rate);
}

EstimatorOptions estimator_options(const Protocol& protocol, const Run& run) {
  const Key key = shared_key(protocol, run)
                      .fold(Purpose::kRun)
                      .fold(static_cast<uint64_t>(run.method))
                      .fold(run.population)
                      .fold(run.width)
                      .fold(std::bit_cast<uint64_t>(run.learning_rate));
  const bool dual = run.method == Method::kForwardGradient;
  return {.population = run.population,
          .probe = dual ? Probe(Dual{}) : Probe(Antithetic{.sigma = protocol.sigma}),
          .distribution = protocol.distribution,
          .seed = key.value,
          .backend = protocol.backend};
}

}  // namespace

Key shared_key(const Protocol& protocol, const Run& run) {
  return Key{protocol.seed}.fold(run.repeat);
}

Trainer::Trainer(const Protocol& protocol, const Run& run, int64_t inputs, int64_t classes,
                 at::Device device)
    : model_({.sizes = {inputs, run.width, classes},
              .seed = shared_key(protocol, run).fold(Purpose::kWeights).fold(run.width).value}) {
  model_->to(device);
  optimizer_ = make_optimizer(protocol, run.learning_rate, model_);
  if (run.method != Method::kBackprop) {
    estimator_.emplace(*model_, estimator_options(protocol, run));
  }
}

Estimate Trainer::step(const at::Tensor& inputs, const at::Tensor& labels) {
  optimizer_->zero_grad();
  const auto objective = model_->cross_entropy(inputs, labels);
  Estimate estimate;
  if (estimator_) {
    estimate = estimator_->backward(objective);
  } else {
    const auto loss = objective();
    loss.backward();
    estimate.loss = loss.detach();
  }
  optimizer_->step();
  return estimate;
}

}  // namespace fwdgrad::detail
