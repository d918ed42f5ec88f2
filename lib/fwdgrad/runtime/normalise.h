// The two halves of dividing an estimate by its root mean square, between which a lean step can add
// up the squares of many blocks.
#pragma once

#include <ATen/core/Tensor.h>

#include <cmath>
#include <cstdint>

namespace fwdgrad::detail {

/// Returns the sum of the squares along the last dimension, in float64.
inline at::Tensor squares_of(const at::Tensor& values) {
  const auto wide = values.to(c10::promoteTypes(values.scalar_type(), at::kFloat));
  return (wide.dim() == 1 ? wide.dot(wide) : wide.square().sum(-1)).to(at::kDouble);
}

/// Returns the factor that gives `count` values with these `squares` a root mean square of 1. It is
/// zero if they all are.
inline at::Tensor inverse_root_mean(const at::Tensor& squares, int64_t count) {
  return squares.rsqrt().mul_(std::sqrt(static_cast<double>(count))).masked_fill_(squares.eq(0), 0);
}

}  // namespace fwdgrad::detail
