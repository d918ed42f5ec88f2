// The large matrix products that a chunk's members share.
#pragma once

#include <ATen/core/Tensor.h>

namespace fwdgrad::detail {

/// Returns what `at::linear` does without a bias, in contiguous memory. On a CPU, a large product
/// in float32 goes to oneDNN, which on AMD processors is about twice as fast as LibTorch's BLAS.
at::Tensor fast_linear(const at::Tensor& input, const at::Tensor& weight);

}  // namespace fwdgrad::detail
