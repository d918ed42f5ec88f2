// The kernel of dots.h. Highway compiles this file once for each instruction set.
#include <algorithm>
#include <array>
#include <type_traits>

#include "fwdgrad/kernels/dots.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fwdgrad/kernels/dots_simd.cpp"
#include <hwy/foreach_target.h>  // Must precede highway.h.
#include <hwy/highway.h>

#include "fwdgrad/kernels/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fwdgrad::detail::HWY_NAMESPACE {
namespace {

// The sums and their operands must fit the registers.
constexpr int kDotColumns = kFewRegisters ? 3 : 5;
/// Of `left` at a time, so that they stay in the second-level cache.
constexpr int64_t kCachedValues = 48'000;

/// A block that passes the last row repeats it, and discards those sums.
template <int kCount, typename T>
HWY_INLINE std::array<const T*, kCount> starts(Rows<const T> matrix, int64_t first, int64_t rows) {
  std::array<const T*, kCount> pointers{};
  HWY_UNROLL(5)
  for (int i = 0; i < kCount; ++i) {
    pointers[i] = matrix.at(std::min(first + i, rows - 1));
  }
  return pointers;
}

template <typename T, typename Sum>
HWY_NOINLINE void dot_block(const DotProducts<T, Sum>& p, int64_t row, int64_t column) {
  const Tag<Sum> d;
  const hn::Rebind<T, decltype(d)> stored;
  const auto left = starts<kDotRows>(p.left, row, p.rows);
  const auto right = starts<kDotColumns>(p.right, column, p.columns);
  std::array<hn::Vec<decltype(d)>, kDotRows * kDotColumns> sums;
  HWY_UNROLL(20)
  for (auto& sum : sums) {
    sum = hn::Zero(d);
  }

  const auto add_terms = [&](const auto& load) HWY_ATTR {
    const auto widened = [&](const T* from) HWY_ATTR {
      if constexpr (std::is_same_v<T, Sum>) {
        return load(from);
      } else {
        return hn::PromoteTo(d, load(from));
      }
    };
    std::array<hn::Vec<decltype(d)>, kDotColumns> operands;
    HWY_UNROLL(5)
    for (int c = 0; c < kDotColumns; ++c) {
      operands[c] = widened(right[c]);
    }
    HWY_UNROLL(4)
    for (int r = 0; r < kDotRows; ++r) {
      const auto values = widened(left[r]);
      HWY_UNROLL(5)
      for (int c = 0; c < kDotColumns; ++c) {
        sums[(r * kDotColumns) + c] = hn::MulAdd(values, operands[c], sums[(r * kDotColumns) + c]);
      }
    }
  };
  int64_t k = 0;
  for (; k + kLanes<Sum> <= p.depth; k += kLanes<Sum>) {
    add_terms([&](const T* from) HWY_ATTR { return hn::LoadU(stored, from + k); });
  }
  if (k < p.depth) {
    add_terms([&](const T* from) HWY_ATTR { return load_first(stored, from + k, p.depth - k); });
  }

  HWY_UNROLL(20)
  for (int i = 0; i < kDotRows * kDotColumns; ++i) {
    const int64_t r = row + (i / kDotColumns);
    const int64_t c = column + (i % kDotColumns);
    if (r < p.rows && c < p.columns) {
      *p.out.at(r, c) = sum_lanes(d, sums[i]) + (p.bias != nullptr ? p.bias[r] : 0);
    }
  }
}

template <typename Products>
void dot_all(const Products& p) {
  const int64_t height = round_up((kCachedValues / p.depth) + 1, kDotRows);
  for (int64_t first = 0; first < p.rows; first += height) {
    for (int64_t column = 0; column < p.columns; column += kDotColumns) {
      for (int64_t row = first; row < std::min(first + height, p.rows); row += kDotRows) {
        dot_block(p, row, column);
      }
    }
  }
}

}  // namespace
}  // namespace fwdgrad::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fwdgrad::detail {

template <typename T, typename Sum>
void multiply(const DotProducts<T, Sum>& products) {
  using Products = DotProducts<T, Sum>;
  HWY_EXPORT_T(kDots, dot_all<Products>);
  HWY_DYNAMIC_DISPATCH_T(kDots)(products);
}

template void multiply(const DotProducts<float>&);
template void multiply(const DotProducts<double>&);
template void multiply(const DotProducts<float, double>&);

}  // namespace fwdgrad::detail
#endif
