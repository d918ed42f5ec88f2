// Momentum as a moving average (Eqs. 35-36): m' = (1 - beta) m + beta g, then x' = x - lr m'.
//
// beta weights the new term, so 1 means no memory, and the usual momentum coefficient is 1 - beta.
// LibTorch's SGD with dampening is not the same sum: it starts m at the first gradient, not at 0.
#pragma once

#include <torch/optim/optimizer.h>

#include "fwdgrad/optim/checked.h"

namespace fwdgrad::optim {

/// In the manner of torch::optim: `MomentumOptions(0.01).beta(0.02)`.
class MomentumOptions : public torch::optim::OptimizerCloneableOptions<MomentumOptions> {
 public:
  MomentumOptions(double lr) : lr_(lr) {}

  [[nodiscard]] double lr() const { return lr_; }
  MomentumOptions& lr(double lr);

  /// Above 0 and at most 1. The default is 0.1.
  [[nodiscard]] double beta() const { return beta_; }
  MomentumOptions& beta(double beta);

  [[nodiscard]] double get_lr() const override { return lr_; }
  void set_lr(double lr) override { this->lr(lr); }
  void serialize(torch::serialize::InputArchive& archive) override;
  void serialize(torch::serialize::OutputArchive& archive) const override;

 private:
  double lr_;
  double beta_ = 0.1;
};

/// Takes parameters or parameter groups, and `MomentumOptions` or just a learning rate.
class Momentum : public Checked<torch::optim::Optimizer> {
 public:
  Momentum(const std::vector<torch::optim::OptimizerParamGroup>& groups,
           const MomentumOptions& defaults);
  Momentum(std::vector<at::Tensor> parameters, const MomentumOptions& defaults)
      : Momentum({torch::optim::OptimizerParamGroup(std::move(parameters))}, defaults) {}

  at::Tensor step(LossClosure closure = nullptr) override;
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;
};

}  // namespace fwdgrad::optim
