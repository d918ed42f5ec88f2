// One use of a layer in a closure's run, and the gradient that its output's gradient gives its
// weight and its bias.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>

#include "fwdgrad/core/layout.h"
#include "fwdgrad/layers/layer.h"

namespace fwdgrad::detail {

/// A layer that the closure runs twice has two uses.
struct LayerUse {
  /// Counts the closure's matrix products, convolutions and lookups, whether or not they are
  /// layers.
  int64_t product = 0;
  Layer layer;
  /// The place of the input among the operator's arguments.
  size_t input_argument = 0;
  WeightPart weight;
  /// A place in the list of parameters.
  std::optional<size_t> bias{};
  /// Whether the bias is added by a later operator, as LibTorch's `nn::Linear` does to a sequence.
  bool has_late_bias = false;
  /// Whether the layer is called as `nn::Linear` or `nn::Conv2d` calls it, on a whole parameter.
  bool is_basic = false;
  /// The shape and dtype of the output.
  Layout::Entry result;
  /// Copies, each of which is undefined if it was not kept.
  at::Tensor input{};
  at::Tensor output{};
  /// Whether the output goes into a ReLU, and nowhere else.
  bool rectified = false;
  /// If it does, and the input was kept: where the ReLU is off.
  at::Tensor inactive{};

  /// The number of places, such as tokens or pixels, at which the layer gives an output.
  [[nodiscard]] int64_t places() const;

  /// Returns the layer's `given` input as `add_weight_gradient` takes it: see
  /// `EstimatorOptions::whitening`.
  [[nodiscard]] at::Tensor whitened(const at::Tensor& given, double whitening) const;

  /// Adds the gradient of the weight to `block`, if `delta` is that of the output. `block` stands
  /// for the parameter's rows from `first_row` on, which for a convolution must be all.
  void add_weight_gradient(const at::Tensor& block, int64_t first_row, const at::Tensor& inputs,
                           const at::Tensor& delta) const;
  [[nodiscard]] at::Tensor bias_gradient(const at::Tensor& delta) const;
};

}  // namespace fwdgrad::detail
