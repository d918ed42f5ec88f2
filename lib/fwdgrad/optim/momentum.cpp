#include "fwdgrad/optim/momentum.h"

#include <torch/optim/serialize.h>

namespace fwdgrad {
namespace optim {

MomentumOptions& MomentumOptions::lr(double lr) {
  detail::check_learning_rate(detail::kMomentumName, lr);
  lr_ = lr;
  return *this;
}

MomentumOptions& MomentumOptions::beta(double beta) {
  TORCH_CHECK_VALUE(
      beta > 0 && beta <= 1, detail::kMomentumName, ": beta must be above 0 and at most 1, but is ",
      beta, ". It weights the new gradient, so the usual momentum of 0.9 is a beta of 0.1.");
  beta_ = beta;
  return *this;
}

void MomentumOptions::serialize(torch::serialize::InputArchive& archive) {
  c10::IValue value;
  archive.read("lr", value);
  lr(value.toDouble());
  archive.read("beta", value);
  beta(value.toDouble());
}

void MomentumOptions::serialize(torch::serialize::OutputArchive& archive) const {
  archive.write("lr", c10::IValue(lr_));
  archive.write("beta", c10::IValue(beta_));
}

}  // namespace optim

namespace detail {
namespace {

struct Average : torch::optim::OptimizerCloneableParamState<Average> {
  at::Tensor value;

  void serialize(torch::serialize::InputArchive& archive) override {
    archive.read("average", value, /*is_buffer=*/true);
  }
  void serialize(torch::serialize::OutputArchive& archive) const override {
    archive.write("average", value, /*is_buffer=*/true);
  }
};

}  // namespace

at::Tensor MovingAverageDescent::step(LossClosure closure) {
  at::Tensor loss;
  if (closure) {
    const at::AutoGradMode with_graph(true);
    loss = closure();
  }
  const at::NoGradGuard no_graph;
  for (auto& group : param_groups_) {
    const auto& options = dynamic_cast<const optim::MomentumOptions&>(group.options());
    for (auto& parameter : group.params()) {
      if (!parameter.grad().defined()) {
        continue;
      }
      auto& state = state_[parameter.unsafeGetTensorImpl()];
      if (!state) {
        state = std::make_unique<Average>();
      }
      auto& average = dynamic_cast<Average&>(*state).value;
      average = average.defined() ? average.to(parameter) : at::zeros_like(parameter);
      average.lerp_(parameter.grad(), options.beta());
      parameter.sub_(average, options.lr());
    }
  }
  return loss;
}

void MovingAverageDescent::save(torch::serialize::OutputArchive& archive) const {
  torch::optim::serialize<Average, optim::MomentumOptions>(archive, *this);
}

void MovingAverageDescent::load(torch::serialize::InputArchive& archive) {
  torch::optim::serialize<Average, optim::MomentumOptions>(archive, *this);
}

}  // namespace detail
}  // namespace fwdgrad
