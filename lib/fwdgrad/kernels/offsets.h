// One member's noise on the outputs of a perceptron's layers, pushed forward a few examples at a
// time. The noise has a row for each example, so here SIMD lanes run over units.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "fwdgrad/kernels/lazy_noise.h"
#include "fwdgrad/kernels/pointwise.h"
#include "fwdgrad/kernels/product.h"

namespace fwdgrad::detail {

template <typename T>
struct OffsetLayer {
  int64_t units = 0;
  /// Where this layer's `[examples, units]` noise starts in a member's noise.
  int64_t noise = 0;
  /// `[inputs, units]`, padded as by `padded_columns`. The first layer needs neither.
  Rows<const T> transposed_weight;
  const T* bias = nullptr;
  /// From the unperturbed pass, both `[examples, units]`: the layer before its activation, and the
  /// derivative of any activation.
  const T* before = nullptr;
  const T* derivative = nullptr;
};

/// A perceptron with at least one hidden layer, a batch, and their unperturbed pass.
template <typename T>
struct OffsetNetwork {
  std::vector<OffsetLayer<T>> layers;
  Nonlinearity nonlinearity = Nonlinearity::kRelu;
  KernelLoss<T> loss;

  /// The number of values of working memory that the kernels below need.
  [[nodiscard]] int64_t scratch_size() const;

  /// Writes each example's slope along its part of `noise`, by pushing a tangent forward.
  void slopes(const LazyNoise<T>& noise, T* scratch, std::span<double> out) const;

  /// Writes each example's loss with step * noise added, for each of `steps`: `[steps, examples]`.
  void losses(const LazyNoise<T>& noise, std::span<const double> steps, T* scratch,
              std::span<double> out) const;
};

}  // namespace fwdgrad::detail
