// Small matrix products for perceptron_simd.cpp, which includes this once for each instruction set.
//
// BLAS would repack both operands for every member. These read noise where it was drawn, and skip
// the zeros of a triangular factor.
#if defined(FWDGRAD_KERNELS_MATMUL_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FWDGRAD_KERNELS_MATMUL_INL_H
#undef FWDGRAD_KERNELS_MATMUL_INL_H
#else
#define FWDGRAD_KERNELS_MATMUL_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <array>

#include "fwdgrad/kernels/perceptron.h"

HWY_BEFORE_NAMESPACE();
namespace fwdgrad::detail::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <typename T>
using Tag = hn::CappedTag<T, kColumnMultiple>;

template <typename T>
inline constexpr auto kLanes = static_cast<int64_t>(hn::MaxLanes(Tag<T>{}));

/// out (`[rows, columns]`) gets, or gains, left (`[rows, depth]`) times right (`[depth, columns]`).
template <typename T>
struct Product {
  T* out = nullptr;
  const T* left = nullptr;
  int64_t left_stride = 0;
  const T* right = nullptr;
  int64_t rows = 0;
  int64_t depth = 0;
  int64_t columns = 0;
  bool accumulate = false;
  /// Whether `right` is zero above its diagonal.
  bool triangular = false;
};

// A block of sums must fit the registers, with room for its operands: AVX-512 has 32, AVX2 has 16.
inline constexpr int kBlockRows = 6;
inline constexpr int kBlockVectors = HWY_ARCH_X86 && HWY_MAX_BYTES < 64 ? 2 : 4;

template <typename T, int kRows, int kVectors>
using Sums = std::array<std::array<hn::Vec<Tag<T>>, kVectors>, kRows>;

/// Adds the terms from `k` on to a block whose first `kActive` vectors have left the zeros above
/// the diagonal. One more vector joins them after each vector's width of terms.
template <typename T, int kRows, int kVectors, int kActive>
HWY_INLINE void add_terms(const Product<T>& p, const T* left, const T* right, int64_t k,
                          Sums<T, kRows, kVectors>& sums) {
  const Tag<T> d;
  const int64_t end = kActive == kVectors ? p.depth : std::min(p.depth, k + kLanes<T>);
  for (; k < end; ++k) {
    std::array<hn::Vec<Tag<T>>, kActive> operands;
    HWY_UNROLL(4)
    for (int v = 0; v < kActive; ++v) {
      operands[v] = hn::LoadU(d, right + (k * p.columns) + (v * kLanes<T>));
    }
    HWY_UNROLL(6)
    for (int r = 0; r < kRows; ++r) {
      const auto weight = hn::Set(d, left[(r * p.left_stride) + k]);
      HWY_UNROLL(4)
      for (int v = 0; v < kActive; ++v) {
        sums[r][v] = hn::MulAdd(weight, operands[v], sums[r][v]);
      }
    }
  }
  if constexpr (kActive < kVectors) {
    add_terms<T, kRows, kVectors, kActive + 1>(p, left, right, k, sums);
  }
}

template <typename T, int kRows, int kVectors, bool kTriangular>
HWY_NOINLINE void multiply_block(const Product<T>& p, int64_t row, int64_t column) {
  const Tag<T> d;
  const int64_t columns = p.columns;
  T* out = p.out + (row * columns) + column;
  Sums<T, kRows, kVectors> sums;
  HWY_UNROLL(24)
  for (int i = 0; i < kRows * kVectors; ++i) {
    const T* at = out + (i / kVectors * columns) + (i % kVectors * kLanes<T>);
    sums[i / kVectors][i % kVectors] = p.accumulate ? hn::LoadU(d, at) : hn::Zero(d);
  }
  add_terms<T, kRows, kVectors, kTriangular ? 1 : kVectors>(
      p, p.left + (row * p.left_stride), p.right + column, kTriangular ? column : 0, sums);
  HWY_UNROLL(24)
  for (int i = 0; i < kRows * kVectors; ++i) {
    hn::StoreU(sums[i / kVectors][i % kVectors], d,
               out + (i / kVectors * columns) + (i % kVectors * kLanes<T>));
  }
}

/// The rows from `row` on of one panel of columns, in the tallest blocks that fit.
template <typename T, int kVectors, int kRows = kBlockRows>
void multiply_panel(const Product<T>& p, int64_t row, int64_t column) {
  const auto block = p.triangular ? multiply_block<T, kRows, kVectors, true>
                                  : multiply_block<T, kRows, kVectors, false>;
  for (; row + kRows <= p.rows; row += kRows) {
    block(p, row, column);
  }
  if constexpr (kRows > 1) {
    multiply_panel<T, kVectors, std::max(kRows - 2, 1)>(p, row, column);
  }
}

/// The columns from `column` on, in the widest panels that fit.
template <typename T, int kVectors = kBlockVectors>
void multiply(const Product<T>& p, int64_t column = 0) {
  for (; column + (kVectors * kLanes<T>) <= p.columns; column += kVectors * kLanes<T>) {
    multiply_panel<T, kVectors>(p, 0, column);
  }
  if constexpr (kVectors > 1) {
    multiply<T, kVectors - 1>(p, column);
  }
}

}  // namespace fwdgrad::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
