// The factorisation and the lift of reduced_draw.h, in the SIMD kernels.
#pragma once

#include <ATen/core/Tensor.h>

#include "fwdgrad/runtime/key.h"

namespace fwdgrad::detail {

/// Without the column of ones, an all-zero row of X would leave a zero on the diagonal of X X^T.
/// Adding this lets Cholesky through, and gives that example a row of zeros in Q^T.
inline constexpr double kLeastDiagonal = 1e-290;

/// Both have the inputs' dtype, and are padded with columns of zeros.
struct SimdFactors {
  /// U^T: `[B, B]`.
  at::Tensor lower;
  /// Q^T: `[B, n]`.
  at::Tensor basis;
  /// n.
  int64_t size = 0;
};

/// Factorises X, with the diagonal of X X^T multiplied by `raise`. X is `inputs`, followed by a
/// column of ones if they have fewer than `size` columns.
SimdFactors simd_factors(const at::Tensor& inputs, int64_t size, double raise);

at::Tensor simd_lift(const SimdFactors& factors, const at::Tensor& sum, const at::Tensor& slopes,
                     Key key, int64_t first_unit);

}  // namespace fwdgrad::detail
