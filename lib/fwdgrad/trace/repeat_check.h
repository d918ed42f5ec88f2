// Notices what no guard can undo: a closure that gives another loss at the same weights, because it
// assigns to its own variables or has its own source of random numbers.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "fwdgrad/core/objective.h"

namespace fwdgrad::detail {

/// Its member functions wait for the device.
class RepeatCheck {
 public:
  /// Runs the loss once more, at the weights that gave `first`.
  RepeatCheck(Closure loss, at::Tensor first)
      : loss_(std::move(loss)), losses_{std::move(first), loss_()} {}

  /// Whether the two losses differ by more than a sum taken in another order would.
  [[nodiscard]] bool differs() const;

  /// For a closure that reads what an earlier run of it made: throws if the two losses differ.
  void refuse_carried_state() const;

  /// Call it once the population has been measured. Throws if the loss's own scatter explains much
  /// of the `differences` that the perturbations made to it.
  void refuse_if_swamping(const at::Tensor& differences);

 private:
  Closure loss_;
  std::vector<at::Tensor> losses_;
};

}  // namespace fwdgrad::detail
