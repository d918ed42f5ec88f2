#include "fwdgrad/noise/simd_reduced_draw.h"

#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <vector>

#include "fwdgrad/kernels/dots.h"
#include "fwdgrad/kernels/noise.h"
#include "fwdgrad/kernels/pointwise.h"
#include "fwdgrad/kernels/triangular.h"
#include "fwdgrad/runtime/parallel.h"
#include "fwdgrad/runtime/simd_algebra.h"

namespace fwdgrad::detail {
namespace {

/// The lower triangle of X X^T in float64, with rows of whole panels. X is `inputs` followed by
/// a column that holds `last_column`, which is 1 or 0.
template <typename T>
at::Tensor lower_gram(const at::Tensor& inputs, double last_column, double raise) {
  const int64_t examples = inputs.size(0);
  auto gram = inputs.new_empty({examples, round_up(examples, kPanelColumns)}, at::kDouble);
  const auto x = rows_of<const T>(inputs);
  const auto out = rows_of<double>(gram);
  const int64_t strips = round_up(examples, kDotRows) / kDotRows;
  parallel_in_turn(strips, [&](int64_t turn) {
    const int64_t first = (strips - 1 - turn) * kDotRows;  // The longest go first.
    const int64_t end = std::min(first + kDotRows, examples);
    multiply(DotProducts<T, double>{.out = out.from(first),
                                    .left = x.from(first),
                                    .right = x,
                                    .rows = end - first,
                                    .depth = inputs.size(1),
                                    .columns = end});
    for (int64_t i = first; i < end; ++i) {
      std::transform(out.at(i), out.at(i, end), out.at(i),
                     [&](double dot) { return dot + last_column; });
      std::fill(out.at(i, end), out.at(i + 1), 0);
      *out.at(i, i) = (*out.at(i, i) * raise) + kLeastDiagonal;
    }
  });
  return gram;
}

/// A fixed count lets the compiler convert in vectors.
template <typename From, typename To>
void convert_panel_row(const From* from, To* to) {
  std::array<To, kPanelColumns> values;
  std::copy_n(from, kPanelColumns, values.begin());
  std::ranges::copy(values, to);
}

/// Solves for the panel of Q^T that starts at column `first`.
template <typename T>
void write_basis(const at::Tensor& lower, const at::Tensor& inputs, double last_column,
                 int64_t first, Rows<T> basis) {
  const int64_t examples = inputs.size(0);
  const int64_t rest = inputs.size(1) - first;
  const auto x = rows_of<const T>(inputs).from(0, first);
  const auto storage = c10::GetCPUAllocator()->allocate(examples * kPanelColumns * sizeof(double));
  const Rows<double> panel{.data = static_cast<double*>(storage.get()), .stride = kPanelColumns};
  for (int64_t i = 0; i < examples; ++i) {
    if (rest >= kPanelColumns) {
      convert_panel_row(x.at(i), panel.at(i));
    } else {
      std::fill(std::copy_n(x.at(i), rest, panel.at(i)), panel.at(i + 1), 0);
      *panel.at(i, rest) = last_column;
    }
  }
  solve_panel(rows_of<const double>(lower), examples, panel);
  for (int64_t i = 0; i < examples; ++i) {
    convert_panel_row(panel.at(i), basis.at(i, first));
  }
}

template <typename T>
SimdFactors factors_of(const at::Tensor& inputs, int64_t size, double raise) {
  const int64_t examples = inputs.size(0);
  const double last_column = size > inputs.size(1) ? 1 : 0;
  const int64_t columns = padded_columns(examples);
  const auto lower = lower_gram<T>(inputs, last_column, raise);
  const bool finite = factorise(rows_of<double>(lower), examples);

  SimdFactors factors{.lower = inputs.new_empty({examples, columns}),
                      .basis = inputs.new_empty({examples, round_up(size, kPanelColumns)}),
                      .size = size};
  if (!finite) {
    // Every slope is then NaN, as it would be with a dense draw.
    factors.lower.fill_(std::numeric_limits<double>::quiet_NaN());
    factors.basis.zero_();
    return factors;
  }
  for (int64_t i = 0; i < examples; ++i) {
    std::copy_n(rows_of<const double>(lower).at(i), columns, rows_of<T>(factors.lower).at(i));
  }
  parallel_for_each(factors.basis.size(1) / kPanelColumns, 1, [&](int64_t panel) {
    write_basis(lower, inputs, last_column, panel * kPanelColumns, rows_of<T>(factors.basis));
  });
  return factors;
}

template <typename T>
double usable_norm(const at::Tensor& slopes) {
  const auto values = slopes.accessor<const T, 1>();
  double norm = 0;
  for (int64_t i = 0; i < values.size(0); ++i) {
    norm = std::isfinite(values[i]) ? std::hypot(norm, values[i]) : norm;
  }
  return norm;
}

/// With R = |d| Xi, this is R + (sum - R Q) Q^T, a tile of units at a time.
template <typename T>
at::Tensor lifted(const SimdFactors& factors, const at::Tensor& sum, double slope_norm, Key key,
                  int64_t first_unit) {
  const int64_t units = sum.size(0);
  const int64_t examples = sum.size(1);
  const int64_t size = factors.size;
  const auto sums = sum.contiguous();
  const auto result = sum.new_empty({units, padded_columns(size)});
  const auto gaps = sum.new_empty({units, examples});
  const std::vector<T> zeros(size);
  for_each_tile(units, 2 * sum.numel() * size, [&](int64_t first, int64_t count) {
    const auto out = rows_of<T>(result).from(first);
    const auto gap = rows_of<T>(gaps).from(first);
    for (int64_t row = 0; row < count; ++row) {
      const std::span residual(out.at(row), size);
      fill_noise({.key = key.value, .member = static_cast<uint32_t>(first_unit + first + row)},
                 residual);
      scaled_sum<T>(zeros.data(), residual.data(), slope_norm, residual);
      std::fill(out.at(row, size), out.at(row + 1), 0);
    }
    multiply(DotProducts<T>{.out = gap,
                            .left = out,
                            .right = rows_of<T>(factors.basis),
                            .rows = count,
                            .depth = out.stride,
                            .columns = examples});
    scaled_sum(rows_of<const T>(sums).at(first), gap.data, -1,
               std::span(gap.data, count * examples));
    multiply<T>({.out = out,
                 .left = gap,
                 .right = rows_of<T>(factors.basis),
                 .rows = count,
                 .depth = examples,
                 .columns = out.stride,
                 .accumulate = true});
  });
  return result.narrow(1, 0, size);
}

}  // namespace

SimdFactors simd_factors(const at::Tensor& inputs, int64_t size, double raise) {
  const auto rows = with_adjacent_columns(inputs);
  return with_type_of(rows,
                      [&]<typename T>(T /*zero*/) { return factors_of<T>(rows, size, raise); });
}

at::Tensor simd_lift(const SimdFactors& factors, const at::Tensor& sum, const at::Tensor& slopes,
                     Key key, int64_t first_unit) {
  return with_type_of(sum, [&]<typename T>(T /*zero*/) {
    return lifted<T>(factors, sum, usable_norm<T>(slopes), key, first_unit);
  });
}

}  // namespace fwdgrad::detail
