// SGD's step on one parameter, whose gradient is formed a block at a time and never held whole.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <optional>

#include "fwdgrad/runtime/rounding.h"

namespace fwdgrad::detail {

struct LeanUpdate {
  /// A boolean: whether any loss was finite. If none was, not even weight decay applies.
  at::Tensor measured;
  double rate = 0;
  double weight_decay = 0;
  /// As in `EstimatorOptions`. A gradient of several blocks is then formed twice.
  bool normalise = false;
  /// A row of an embedding whose gradient is known to be zero.
  std::optional<int64_t> padding_row{};
  /// For a parameter of 16 bits.
  Dither dither{};
};

struct BlockGradient {
  /// The size of every block but the last.
  int64_t values = 0;
  /// Returns a new flat tensor with the gradient of `block`, which starts at value number `first`
  /// of the parameter. It has at least 32 bits.
  std::function<at::Tensor(int64_t first, const at::Tensor& block)> of;
};

void descend_in_blocks(const at::Tensor& weights, const BlockGradient& gradient,
                       const LeanUpdate& update);

}  // namespace fwdgrad::detail
