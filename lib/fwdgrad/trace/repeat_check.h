// Notices what no guard can undo: a closure that gives another loss at the same weights, because it
// assigns to its own variables or has its own source of random numbers.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "fwdgrad/core/objective.h"

namespace fwdgrad::detail {

/// Whether two losses differ by more than a sum taken in another order would.
bool losses_differ(const at::Tensor& left, const at::Tensor& right);

/// Its member functions wait for the device.
class RepeatCheck {
 public:
  /// Runs the loss once more, at the weights that gave `first`.
  RepeatCheck(Closure loss, at::Tensor first)
      : loss_(std::move(loss)), losses_{std::move(first), loss_()} {}

  [[nodiscard]] bool differs() const { return losses_differ(losses_[0], losses_[1]); }

  /// For a closure that reads what an earlier run of it made: throws if the two losses differ.
  void refuse_carried_state() const;

  /// Call it once the population has been measured. Throws if the loss's own scatter explains much
  /// of the `differences` that the members made to it: `[members, ...]`.
  void refuse_if_swamping(const at::Tensor& differences);

  /// For a method that joins one run's layer inputs to another run's slopes: throws if the two
  /// losses differ by more than rounding.
  void refuse_other_batches() const;

 private:
  Closure loss_;
  std::vector<at::Tensor> losses_;
};

}  // namespace fwdgrad::detail
