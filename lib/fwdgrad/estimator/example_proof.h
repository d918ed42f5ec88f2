// Whether examples affect each other may depend on a batch's values, as on a graph's edges. So a
// step either proves from the operators that they cannot, or tests it.
#pragma once

#include "fwdgrad/run/row_axes.h"
#include "fwdgrad/trace/trace.h"

namespace fwdgrad::detail {

/// Follows the examples' rows from each traced layer to the losses, in the latest run that it was a
/// tap of. The number of examples is known only from the losses, so each run assumes that of the
/// run before.
class ExampleProof final : public Tap {
 public:
  /// `trace` must see each operator first.
  ExampleProof(const Trace& trace, Model& model) : trace_(trace), model_(model) {}

  void start() override;
  void see(const Call& call) override;

  /// Takes what the closure returns, with the examples first. Call it inside the run.
  void conclude(const at::Tensor& result, int64_t examples);

  /// Whether noise on one example's rows of any layer's output can reach only that example's loss.
  [[nodiscard]] bool holds() const { return holds_; }

 private:
  /// Whether a tensor's perturbed rows, if it has any, lie in the examples' order.
  [[nodiscard]] bool is_in_order(const at::Tensor& tensor);

  const Trace& trace_;
  Model& model_;
  /// Unset once the proof has failed.
  std::optional<RowAxes> axes_;
  size_t uses_ = 0;
  bool holds_ = false;
};

}  // namespace fwdgrad::detail
