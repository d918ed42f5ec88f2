// The loss at a perceptron's outputs, in tensor algebra.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace fwdgrad::detail {

/// `scale` times the mean over the examples of a term for each: the cross-entropy of its label, or
/// the squared distance from its outputs to its targets.
struct OutputLoss {
  /// `[examples]` and `[examples, outputs]`. Exactly one of them is defined.
  at::Tensor labels{};
  at::Tensor targets{};
  /// What each example's cross-entropy is multiplied by: `[examples]`, or undefined for ones.
  at::Tensor weights{};
  double scale = 1;

  struct Scored {
    at::Tensor loss;
    /// A tangent of the outputs moves each example's weighted term by its dot product with these.
    at::Tensor errors;
  };

  /// Returns the loss of each matrix in `values`. `dim` runs over the outputs, and is -1 or -2. The
  /// other of those runs over the examples.
  [[nodiscard]] at::Tensor of(const at::Tensor& values, int64_t dim) const;

  /// The same for one matrix, `[outputs, examples]`, with what its tangents need.
  [[nodiscard]] Scored score(const at::Tensor& values) const;

  /// Divides the examples into runs of `length`, and returns the loss of `count` runs from `first`
  /// on. Its `of` takes values with a matrix for each of those runs.
  [[nodiscard]] OutputLoss runs(int64_t length, int64_t first, int64_t count) const;
};

}  // namespace fwdgrad::detail
