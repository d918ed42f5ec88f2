// Evaluates a closure for many members in one pass.
#pragma once

#include "fwdgrad/backends/torch/loss_runner.h"
#include "fwdgrad/core/measurer.h"

namespace fwdgrad::detail {

/// Throws a `c10::Error`, and changes nothing, if the closure cannot be batched.
class BatchedEvaluator final : public Evaluator {
 public:
  BatchedEvaluator(const Probed& loss, Key rounding)
      : loss_(loss), parameters_(loss.tensors), rounding_(rounding) {}

  at::Tensor centre() override { return loss_(); }
  Tangents tangents(at::TensorList members) override;
  at::Tensor losses(at::TensorList members, const std::vector<double>& steps) override;

  /// Whether it threw because no operator led from a parameter to the loss.
  [[nodiscard]] bool found_no_dependence() const { return found_no_dependence_; }

 private:
  const Probed& loss_;
  at::TensorList parameters_;
  Key rounding_;
  bool found_no_dependence_ = false;
};

}  // namespace fwdgrad::detail
