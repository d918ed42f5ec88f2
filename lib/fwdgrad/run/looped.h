// Evaluates a closure one member at a time.
#pragma once

#include "fwdgrad/core/measurer.h"
#include "fwdgrad/trace/loss_runner.h"

namespace fwdgrad::detail {

/// The plain way, which the batched one is tested against. The parameters themselves carry each
/// tangent or perturbation, so the closure may do anything with them, even read their memory. They
/// have their own bits back afterwards, also if it throws.
class LoopedEvaluator final : public Evaluator {
 public:
  LoopedEvaluator(const Probed& loss, Key rounding)
      : loss_(loss), parameters_(loss.tensors), rounding_(rounding) {}

  at::Tensor centre() override { return loss_(); }
  Tangents tangents(at::TensorList members) override;
  at::Tensor losses(at::TensorList members, const std::vector<double>& steps) override;

  /// Whether `losses` has only ever seen one value.
  [[nodiscard]] bool saw_constant_loss() const { return lowest_.equal(highest_); }

 private:
  const Probed& loss_;
  at::TensorList parameters_;
  Key rounding_;
  at::Tensor lowest_;
  at::Tensor highest_;
};

}  // namespace fwdgrad::detail
