// Evaluates a closure for many members in one pass.
#pragma once

#include "fwdgrad/backends/torch/loss_runner.h"
#include "fwdgrad/backends/tuned/clean_products.h"
#include "fwdgrad/backends/tuned/offsets.h"
#include "fwdgrad/core/measurer.h"

namespace fwdgrad::detail {

/// Throws a `c10::Error`, and changes nothing, if the closure cannot be batched.
class BatchedEvaluator final : public Evaluator {
 public:
  struct Setting {
    Key rounding;
    /// If it is given, the members are as its noise is drawn.
    Offsets* offsets = nullptr;
    /// The bytes in which layers' unperturbed outputs may be kept from chunk to chunk.
    int64_t spare_bytes = 0;
    /// Whether all steps of ES go in one pass, which takes their memory and saves their operators.
    bool joins_steps = false;
  };

  BatchedEvaluator(const Probed& loss, const Setting& setting)
      : loss_(loss), parameters_(loss.tensors), setting_(setting), clean_(setting.spare_bytes) {}

  at::Tensor centre() override { return loss_(); }
  Tangents tangents(at::TensorList members) override;
  at::Tensor losses(at::TensorList members, const std::vector<double>& steps) override;

  /// Whether it threw because no operator led from a parameter to the loss.
  [[nodiscard]] bool found_no_dependence() const { return found_no_dependence_; }

 private:
  /// Runs the closure in the pass of `stacking`, which must be open. `steps` is empty for tangents.
  at::Tensor run(const Stacking& stacking, at::TensorList members, at::ArrayRef<double> steps);
  /// Returns what stands in for the parameter in `place`, given the members' full-sized `noise`.
  [[nodiscard]] at::Tensor stand_in(const Stacking& stacking, size_t place, const at::Tensor& noise,
                                    at::ArrayRef<double> steps) const;

  const Probed& loss_;
  at::TensorList parameters_;
  Setting setting_;
  CleanProducts clean_;
  bool found_no_dependence_ = false;
};

}  // namespace fwdgrad::detail
