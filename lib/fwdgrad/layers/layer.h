// A layer, here, is an operator that is linear in a weight matrix: a matrix product, a convolution
// or an embedding. Noise on that weight reaches the loss only as an offset to the layer's output.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <vector>

#include "fwdgrad/layers/stacked.h"
#include "fwdgrad/runtime/rounding.h"

namespace fwdgrad::detail {

/// How a layer combines its input with its weight. Below, a weight has its q outputs as its first
/// dimension, and each of them takes p inputs. The output's dimension of size q holds its channels.
/// All tensors are plain ones.
struct Layer {
  enum class Kind : uint8_t {
    /// x W^T, on the input's last dimension.
    kLinear,
    /// W x, on the last but one.
    kFromLeft,
    kConvolution,
    /// An embedding. Its input is integers, each of which stands for a one-hot row.
    kLookup,
  };

  /// Of a convolution, with a value for each spatial dimension.
  struct Window {
    std::vector<int64_t> size{};
    std::vector<int64_t> stride{};
    std::vector<int64_t> dilation{};
    std::vector<int64_t> padding_before{};
    std::vector<int64_t> padding_after{};
    int64_t groups = 1;

    bool operator==(const Window&) const = default;
  };

  Kind kind = Kind::kLinear;
  Window window{};
  /// The row of an embedding that takes no noise and no gradient, or -1.
  int64_t padding_row = -1;

  bool operator==(const Layer&) const = default;

  /// The dimension of the channels, counted from the end.
  [[nodiscard]] int64_t channels() const;

  /// Returns the output for the weight `stored`, without a bias, in contiguous memory unless it is
  /// a convolution's. The input may have a further leading dimension. Unless it is a lookup's, it
  /// decides the dtype.
  [[nodiscard]] at::Tensor apply(const at::Tensor& input, const at::Tensor& stored) const;

  /// Returns the output of each member's own weight, `[members, k, p]`, on that member's input:
  /// `[members, ...]`, with k channels.
  [[nodiscard]] at::Tensor apply_each(const Stacked& input, const at::Tensor& weights) const;

  /// Mixes the k channels of `inner`, `[members, ...]`, into q by each member's `mixing`,
  /// `[members, k, q]`, and adds `scale` times the result to the contiguous `outputs`. In a
  /// convolution with groups, `inner` has k channels for each group, and those reach only its
  /// outputs.
  void mix_into(const at::Tensor& outputs, const at::Tensor& inner, const at::Tensor& mixing,
                double scale) const;

  /// Returns the p inputs behind each place in the output: `[places, p]`. For a convolution those
  /// are its patches, and it must have one or two spatial dimensions. A lookup has none.
  [[nodiscard]] at::Tensor rows_of(const at::Tensor& input) const;

  /// Adds the weight's gradient to `sum`, `[q, p]`, if `delta` is the output's.
  void add_gradient(const at::Tensor& sum, const at::Tensor& input, const at::Tensor& delta) const;
};

/// Some consecutive rows of a parameter, which is taken as a matrix whose rows are its first
/// dimension.
struct WeightPart {
  /// In the list of parameters.
  size_t place = 0;
  int64_t first_row = 0;
  int64_t rows = 0;
  /// Whether the layer takes those rows as its inputs, and not as its outputs.
  bool rows_are_inputs = false;

  bool operator==(const WeightPart&) const = default;

  /// Returns this part of `matrix`, which has the parameter's shape, with the layer's outputs
  /// first.
  [[nodiscard]] at::Tensor of(const at::Tensor& matrix) const {
    const auto part = matrix.flatten(1).narrow(0, first_row, rows);
    return rows_are_inputs ? part.t() : part;
  }
};

/// One call of a layer whose weight is not perturbed itself. The layer runs with its plain weight,
/// and what each member's noise would have done is added to the output as an offset.
struct OffsetUse {
  const Layer& layer;
  WeightPart part;
  /// How many layers have taken this parameter earlier in the run.
  size_t number;
  const Stacked& input;
  /// The step of ES, or 1 for a tangent.
  double scale;
  /// Decides how outputs of 16 bits round.
  Dither dither{};

  /// Calls `add`, which must add offsets to a tensor of at least 32 bits, so that they end up in
  /// `outputs`. An output of 16 bits is rounded at random, since the nearest value would undo a
  /// small offset.
  void add_through_32_bits(const at::Tensor& outputs,
                           const std::function<void(const at::Tensor&)>& add) const;

  /// Adds the offsets of the noise A R^T / sqrt(r) on a parameter with so many `rows`. `factors`
  /// holds A^T beside R^T: `[members, r, rows + columns]`.
  void add_low_rank(const at::Tensor& factors, int64_t rows, const at::Tensor& outputs) const;
};

/// Whether each member's own matrix in `weights` is large enough for a CPU to take them one by one.
inline bool has_large_products(const at::Tensor& weights) {
  return weights.is_cpu() && weights.dim() == 3 &&
         std::min(weights.size(1), weights.size(2)) >= 128;
}

}  // namespace fwdgrad::detail
