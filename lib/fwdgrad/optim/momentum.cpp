#include "fwdgrad/optim/momentum.h"

#include <torch/optim/serialize.h>

namespace fwdgrad::optim {
namespace {

constexpr std::string_view kMomentumName = "fwdgrad::optim::Momentum";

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

MomentumOptions& MomentumOptions::lr(double lr) {
  detail::check_learning_rate(kMomentumName, lr);
  lr_ = lr;
  return *this;
}

MomentumOptions& MomentumOptions::beta(double beta) {
  TORCH_CHECK_VALUE(
      beta > 0 && beta <= 1, kMomentumName, ": beta must be above 0 and at most 1, but is ", beta,
      ". It weights the new gradient, so the usual momentum of 0.9 is a beta of 0.1.");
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

Momentum::Momentum(const std::vector<torch::optim::OptimizerParamGroup>& groups,
                   const MomentumOptions& defaults)
    : Checked(kMomentumName, groups, std::make_unique<MomentumOptions>(defaults)) {}

at::Tensor Momentum::step(LossClosure closure) {
  at::Tensor loss;
  if (closure) {
    const at::AutoGradMode with_graph(true);
    loss = closure();
  }
  const at::NoGradGuard no_graph;
  for (auto& group : param_groups_) {
    const auto& options = dynamic_cast<const MomentumOptions&>(group.options());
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

void Momentum::save(torch::serialize::OutputArchive& archive) const {
  Checked::save(archive);
  torch::optim::serialize<Average, MomentumOptions>(archive, *this);
}

void Momentum::load(torch::serialize::InputArchive& archive) {
  Checked::load(archive);
  torch::optim::serialize<Average, MomentumOptions>(archive, *this);
}

}  // namespace fwdgrad::optim
