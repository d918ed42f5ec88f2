// The SIMD kernels' products on whole tensors, shared among the threads. On matrices this small
// they beat BLAS, and no result depends on the number of threads.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <type_traits>

#include "fwdgrad/kernels/product.h"

namespace fwdgrad::detail {

/// The rows of a matrix on the CPU. `Rows::at` takes its columns to be adjacent.
template <typename T>
Rows<T> rows_of(const at::Tensor& matrix) {
  if constexpr (std::is_const_v<T>) {
    return {static_cast<T*>(matrix.const_data_ptr()), matrix.stride(0)};
  } else {
    return {static_cast<T*>(matrix.mutable_data_ptr()), matrix.stride(0)};
  }
}

/// Calls `body` with a zero of the tensor's type, which is float32 or float64.
template <typename Body>
auto with_type_of(const at::Tensor& tensor, const Body& body) {
  return tensor.scalar_type() == at::kDouble ? body(0.0) : body(0.0F);
}

/// Moving one value takes about as long as this many multiplications.
inline constexpr int64_t kMoveWork = 16;

/// Calls `task(first, count)` on runs of `rows`, in parallel if `work` multiplications repay it.
void for_each_tile(int64_t rows, int64_t work, const std::function<void(int64_t, int64_t)>& task);

/// Returns the transpose of `matrix`, padded with zeros as by `padded_columns`.
at::Tensor padded_transpose(const at::Tensor& matrix);

/// Returns `matrix`, or a copy if `Rows` cannot describe it.
at::Tensor with_adjacent_columns(const at::Tensor& matrix);

/// Returns `left` times `right`, which must be padded, with any `bias` added to each column.
at::Tensor simd_affine(const at::Tensor& left, const at::Tensor& bias, const at::Tensor& right);

/// Returns `left.mm(right)`, as a view of a padded matrix.
at::Tensor simd_mm(const at::Tensor& left, const at::Tensor& right);

/// Returns `left.mm(right)` in float32 or float64 on any device, by `simd_mm` where there is one.
inline at::Tensor large_product(const at::Tensor& left, const at::Tensor& right) {
#ifdef FWDGRAD_HAS_HIGHWAY
  if (left.is_cpu()) {
    return simd_mm(left, right);
  }
#endif
  return left.mm(right);
}

}  // namespace fwdgrad::detail
