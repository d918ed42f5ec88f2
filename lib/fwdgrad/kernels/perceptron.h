// One member's weight noise through a perceptron, with everything in cache. Values only ever move
// from a layer to the next one.
//
// Activations are stored a row for each unit and a column for each example, so that SIMD lanes run
// over examples. Weights and their noise keep LibTorch's layout, a row for each output unit.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "fwdgrad/kernels/lazy_noise.h"
#include "fwdgrad/kernels/pointwise.h"

namespace fwdgrad::detail {

template <typename T>
struct KernelLayer {
  int64_t inputs = 0;
  int64_t units = 0;
  /// Where this layer's weight noise and bias noise start in a member's noise.
  int64_t weight_noise = 0;
  int64_t bias_noise = 0;
  /// What the weight noise multiplies: `[inputs, columns]`.
  const T* noise_input = nullptr;
  /// Whether that is `[examples, inputs]` instead, which only the first layer's may be.
  bool by_example = false;
  /// Whether the draw is reduced. Then `noise_input` is a triangular factor with a row for each
  /// example, and there is no bias noise.
  bool reduced = false;
  const T* weight = nullptr;
  const T* bias = nullptr;
  /// From the unperturbed pass, all `[units, columns]`: the layer before and after its activation,
  /// and the activation's derivative, which ReLU does without. The last layer has only the first.
  const T* before = nullptr;
  const T* after = nullptr;
  const T* derivative = nullptr;
};

/// A perceptron with at least one hidden layer, a batch, and their unperturbed pass.
template <typename T>
struct KernelNetwork {
  std::vector<KernelLayer<T>> layers;
  Nonlinearity nonlinearity = Nonlinearity::kRelu;
  KernelLoss<T> loss;

  /// The number of values of working memory that the kernels below need. They must start finite.
  [[nodiscard]] int64_t scratch_size() const;

  /// Writes the mean loss's slope along `noise`, by pushing a tangent forward.
  void slopes(const LazyNoise<T>& noise, T* scratch, std::span<double> out) const;

  /// For each of one or two `steps`, writes the mean loss at weights + step * noise. Only the first
  /// layer may be reduced.
  void losses(const LazyNoise<T>& noise, std::span<const double> steps, T* scratch,
              std::span<double> out) const;
};

}  // namespace fwdgrad::detail
