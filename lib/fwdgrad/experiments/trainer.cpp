#include "fwdgrad/experiments/trainer.h"

#include <algorithm>
#include <bit>

#include "fwdgrad/experiments/presets.h"

namespace fwdgrad::detail {
namespace {

EstimatorOptions estimator_options(const Protocol& protocol, const Run& run) {
  const Key key = shared_key(protocol, run)
                      .fold(Purpose::kRun)
                      .fold(static_cast<uint64_t>(run.method))
                      .fold(run.population)
                      .fold(run.width)
                      .fold(std::bit_cast<uint64_t>(run.learning_rate));
  const bool dual = run.method != Method::kEvolutionStrategy;
  return {.population = std::max<int64_t>(run.population, 1),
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
  optimizer_ =
      make_optimizer(protocol.optimizer, model_->parameters(), run.learning_rate, protocol.beta);
  if (run.method != Method::kBackprop) {
    estimator_.emplace(*model_, with_guess(estimator_options(protocol, run), run.method,
                                           guess_beta_for(protocol, run, inputs, classes)));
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
