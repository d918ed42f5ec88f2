// What lies between a perceptron's products: activations, and the loss.
#pragma once

#include <cstdint>
#include <span>

namespace fwdgrad::detail {

/// The activations that the kernels can evaluate. Tangents can cross any other, given its slopes.
enum class Nonlinearity : uint8_t { kRelu, kElu, kTanh, kOther };

/// out = base + scale * change. Here and below, `out` may be one of the operands.
template <typename T>
void scaled_sum(const T* base, const T* change, double scale, std::span<T> out);

/// out = left * right, entry by entry.
template <typename T>
void entrywise_product(const T* left, const T* right, std::span<T> out);

/// Returns the sum of left * right.
template <typename T>
double dot_product(const T* left, std::span<const T> right);

/// out = the activation of base + scale * change, or of base if `change` is null. A NaN stays one.
template <typename T>
void activate_sum(Nonlinearity nonlinearity, const T* base, const T* change, double scale,
                  std::span<T> out);

/// A batch's loss: the cross-entropy if there are `labels`, and else the squared distance from each
/// example's outputs to its `targets`. Its matrices are `[classes, columns]`.
template <typename T>
struct KernelLoss {
  int64_t classes = 0;
  int64_t examples = 0;
  /// The examples, padded with finite values as by `padded_columns`.
  int64_t columns = 0;
  const int64_t* labels = nullptr;
  const T* targets = nullptr;
  /// The unperturbed softmax, or for the squared distance the unperturbed outputs.
  const T* predictions = nullptr;
  /// Multiplies each example's loss.
  double scale = 1;

  /// Writes the softmax of each column, padding included.
  void softmax(const T* logits, T* out) const;

  /// Writes each example's loss, or their mean if `out` has one place. It is in double so that
  /// small differences survive.
  void losses(const T* logits, std::span<double> out) const;

  /// Likewise the loss's tangent, given the tangent of the logits.
  void slopes(const T* tangent, std::span<double> out) const;
};

}  // namespace fwdgrad::detail
