// Adds a change to 16-bit values, and rounds each sum up or down at random. The CPU and the CUDA
// kernels both call `RoundedRow::value`.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>

#include "fwdgrad/kernels/box_muller.h"

struct CUstream_st;

namespace fwdgrad::detail {

/// A bfloat16, which is the upper half of a float32. Its conversions do not round.
struct UpperHalf {
  uint16_t bits;

  UpperHalf() = default;
  FWDGRAD_HOST_DEVICE explicit UpperHalf(float value)
      : bits(static_cast<uint16_t>(same_bits<uint32_t>(value) >> 16)) {}
  FWDGRAD_HOST_DEVICE explicit operator float() const {
    return same_bits<float>(uint32_t{bits} << 16);
  }
};

/// The number of a float32's lowest bits that a bfloat16 or a float16 drops.
template <typename T>
inline constexpr int kDroppedBits = 13;
template <>
inline constexpr int kDroppedBits<UpperHalf> = 16;

/// An array `[members, rows, columns]` whose columns are adjacent. A stride may be zero.
struct MemberRows {
  void* data = nullptr;
  int64_t member_stride = 0;
  int64_t row_stride = 0;

  template <typename T>
  [[nodiscard]] FWDGRAD_HOST_DEVICE T* at(int64_t member, int64_t row) const {
    return static_cast<T*>(data) + (member * member_stride) + (row * row_stride);
  }
};

/// Stands for out = base + scale * row_factors * change, of which `out` and `base` have 16 bits.
struct RoundedSum {
  MemberRows out;
  MemberRows base;
  MemberRows change;
  /// One column of float32. If its data are null, every factor is 1.
  MemberRows row_factors;
  bool is_bfloat16 = true;
  /// Otherwise the change has the type of `out`.
  bool has_float32_change = true;
  int64_t members = 1;
  int64_t rows = 1;
  int64_t columns = 1;
  float scale = 1;
  /// Each value needs a uniform 16-bit number. The first value's is `first_dither`, and each next
  /// one adds `dither_stride`. A random odd stride keeps the numbers of two values nearly
  /// independent.
  uint16_t first_dither = 0;
  uint16_t dither_stride = 1;
};

/// What each member adds to the dither: 2^16 over the golden ratio. Its multiples spread more
/// evenly than random numbers would.
inline constexpr int64_t kMemberDither = 40503;

/// Calls `body` with a value of the type of the sum's `out`, and one of the type of its change.
/// `Float16` is the device's own type for that.
template <typename Float16, typename Body>
void with_types_of(const RoundedSum& sum, const Body& body) {
  const auto with_change = [&](auto value) {
    sum.has_float32_change ? body(value, 0.0F) : body(value, value);
  };
  sum.is_bfloat16 ? with_change(UpperHalf()) : with_change(Float16());
}

/// One row of a `RoundedSum`.
template <typename T, typename Change>
struct RoundedRow {
  T* out;
  const T* base;
  const Change* change;
  float factor;
  uint16_t first_dither;
  uint16_t dither_stride;

  FWDGRAD_HOST_DEVICE RoundedRow(const RoundedSum& sum, int64_t member, int64_t row)
      : out(sum.out.at<T>(member, row)),
        base(sum.base.at<T>(member, row)),
        change(sum.change.at<Change>(member, row)),
        factor(sum.row_factors.data != nullptr ? sum.scale * *sum.row_factors.at<float>(member, row)
                                               : sum.scale),
        first_dither(static_cast<uint16_t>(sum.first_dither + (member * kMemberDither) +
                                           (row * sum.columns * sum.dither_stride))),
        dither_stride(sum.dither_stride) {}

  /// Adding the dither to the bits that `T` drops carries into the rest with the right probability.
  [[nodiscard]] FWDGRAD_HOST_DEVICE T value(int64_t column) const {
    const float exact =
        static_cast<float>(base[column]) + (factor * static_cast<float>(change[column]));
    const auto dither =
        static_cast<uint16_t>(first_dither + (static_cast<uint32_t>(column) * dither_stride));
    const auto bits = same_bits<uint32_t>(exact);
    const bool is_nan = (bits & 0x7FFFFFFFU) > 0x7F800000U;
    const uint32_t raised = bits + (is_nan ? 0U : uint32_t{dither} >> (16 - kDroppedBits<T>));
    return T(same_bits<float>(raised & (~0U << kDroppedBits<T>)));
  }
};

/// Writes the row's values from `column` up to `end`. The loop is inlined so that the compiler can
/// use the caller's instruction set.
template <typename T, typename Change>
[[gnu::always_inline]] inline void round_columns(const RoundedRow<T, Change> row, int64_t column,
                                                 int64_t end) {
  // A fixed count and a buffer of their own let the compiler use SIMD, although `out` may be
  // `base`.
  constexpr int64_t kAtOnce = 32;
  for (; column + kAtOnce <= end; column += kAtOnce) {
    std::array<T, kAtOnce> values;
    for (int64_t i = 0; i < kAtOnce; ++i) {
      values[i] = row.value(column + i);
    }
    std::memcpy(row.out + column, values.data(), sizeof(values));
  }
  for (; column < end; ++column) {
    row.out[column] = row.value(column);
  }
}

/// The same for bfloat16, with this CPU's widest vectors. Defined only in builds with Highway.
void round_columns_with_simd(const RoundedRow<UpperHalf, float>& row, int64_t column, int64_t end);

/// Queues the sum, whose arrays are in GPU memory. Defined only in builds with CUDA.
void add_rounded_on_gpu(const RoundedSum& sum, CUstream_st* queue);

}  // namespace fwdgrad::detail
