#include "fwdgrad/runtime/simd_algebra.h"

#include <algorithm>

#include "fwdgrad/kernels/transpose.h"
#include "fwdgrad/runtime/parallel.h"

namespace fwdgrad::detail {
namespace {

/// A tile stays in cache, and is whole blocks of the kernels' rows if each thread has several.
constexpr int64_t kTileRowMultiple = 12;
constexpr int64_t kMaxTileRows = 48;
/// Fewer multiplications than this are done sooner than another thread can join in.
constexpr int64_t kWorkPerThread = 200'000;

}  // namespace

void for_each_tile(int64_t rows, int64_t work, const std::function<void(int64_t, int64_t)>& task) {
  const int64_t threads = std::clamp<int64_t>(work / kWorkPerThread, 1, thread_count());
  if (threads == 1) {
    task(0, rows);
    return;
  }
  const int64_t shares = round_up(rows, threads * kMaxTileRows) / kMaxTileRows;
  const int64_t even = round_up(rows, shares) / shares;
  const int64_t height = shares == threads ? even : round_up(even, kTileRowMultiple);
  parallel_in_turn(round_up(rows, height) / height, [&](int64_t tile) {
    task(tile * height, std::min(height, rows - (tile * height)));
  });
}

at::Tensor padded_transpose(const at::Tensor& matrix) {
  const int64_t rows = matrix.size(0);
  auto out = matrix.new_empty({matrix.size(1), padded_columns(rows)});
  with_type_of(matrix, [&]<typename T>(T /*zero*/) {
    const auto from = rows_of<const T>(matrix);
    const int64_t step = matrix.stride(1);
    const auto to = rows_of<T>(out);
    for_each_tile(out.size(0), kMoveWork * out.numel(), [&](int64_t first, int64_t count) {
      transpose_into(to.from(first), from.from(0, first * step), step, rows, count);
      for (int64_t i = first; i < first + count; ++i) {
        std::fill(to.at(i) + rows, to.at(i + 1), 0);
      }
    });
  });
  return out;
}

at::Tensor with_adjacent_columns(const at::Tensor& matrix) {
  return matrix.stride(1) == 1 ? matrix : padded_transpose(matrix.t()).narrow(1, 0, matrix.size(1));
}

at::Tensor simd_affine(const at::Tensor& left, const at::Tensor& bias, const at::Tensor& right) {
  const auto biases = bias.defined() ? bias.contiguous() : bias;
  auto out = right.new_empty({left.size(0), right.size(1)});
  with_type_of(right, [&]<typename T>(T /*zero*/) {
    for_each_tile(out.size(0), out.numel() * right.size(0), [&](int64_t first, int64_t count) {
      multiply<T>({.out = rows_of<T>(out).from(first),
                   .left = rows_of<const T>(left).from(first),
                   .left_step = left.stride(1),
                   .right = rows_of<const T>(right),
                   .rows = count,
                   .depth = right.size(0),
                   .columns = right.size(1),
                   .bias = biases.defined() ? biases.const_data_ptr<T>() + first : nullptr});
    });
  });
  return out;
}

at::Tensor simd_mm(const at::Tensor& left, const at::Tensor& right) {
  const int64_t columns = right.size(1);
  const bool ready = right.stride(1) == 1 && columns == padded_columns(columns);
  return simd_affine(left, {}, ready ? right : padded_transpose(right.t())).narrow(1, 0, columns);
}

}  // namespace fwdgrad::detail
