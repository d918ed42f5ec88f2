// The large matrix products that a chunk's members share.
#pragma once

#include <ATen/core/Tensor.h>

namespace fwdgrad::detail {

/// Returns what `at::linear` does without a bias, in contiguous memory. On a CPU, a large product
/// in float32 goes to oneDNN where that is faster than LibTorch's BLAS, which it can be twice over.
/// One in 16 bits is computed in float32 if the processor has no instructions for that dtype.
at::Tensor fast_linear(const at::Tensor& input, const at::Tensor& weight);

/// Adds `upper`, `[n, k]`, times each member's `right`, `[members, k, q]`, to its `outputs`,
/// `[members, n, q]`. `upper` must be zero below its diagonal, and a CPU skips those zeros.
void add_triangular_products(const at::Tensor& outputs, const at::Tensor& upper,
                             const at::Tensor& right);

}  // namespace fwdgrad::detail
