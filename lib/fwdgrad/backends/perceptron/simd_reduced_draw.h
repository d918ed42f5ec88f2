// The factorisation and the lift of reduced_draw.h, in the SIMD kernels.
#pragma once

#include <ATen/core/Tensor.h>

#include "fwdgrad/core/key.h"

namespace fwdgrad::detail {

/// Both have the inputs' dtype, and are padded with columns of zeros.
struct SimdFactors {
  /// U^T: `[B, B]`.
  at::Tensor lower;
  /// Q^T: `[B, n]`.
  at::Tensor basis;
  /// n.
  int64_t size = 0;
};

/// Factorises `inputs`, `[B, n - 1]`, with the diagonal of X X^T multiplied by `raise`.
SimdFactors simd_factors(const at::Tensor& inputs, double raise);

at::Tensor simd_lift(const SimdFactors& factors, const at::Tensor& sum, const at::Tensor& slopes,
                     Key key, int64_t first_unit);

}  // namespace fwdgrad::detail
