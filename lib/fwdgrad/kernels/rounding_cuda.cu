// Rounding at random on a GPU: a thread for each value.
#include <cuda_fp16.h>

#include "fwdgrad/kernels/rounding.h"

namespace fwdgrad::detail {
namespace {

constexpr int64_t kRoundingThreads = 256;

template <typename T, typename Change>
__global__ void round_values(RoundedSum sum) {
  const int64_t place = (blockIdx.x * kRoundingThreads) + threadIdx.x;
  const int64_t line = place / sum.columns;
  if (line < sum.members * sum.rows) {
    const RoundedRow<T, Change> row(sum, line / sum.rows, line % sum.rows);
    const int64_t column = place - (line * sum.columns);
    row.out[column] = row.value(column);
  }
}

}  // namespace

void add_rounded_on_gpu(const RoundedSum& sum, CUstream_st* queue) {
  const int64_t values = sum.members * sum.rows * sum.columns;
  const dim3 grid((values + kRoundingThreads - 1) / kRoundingThreads);
  with_types_of<__half>(sum, [&](auto value, auto change) {
    round_values<decltype(value), decltype(change)><<<grid, kRoundingThreads, 0, queue>>>(sum);
  });
}

}  // namespace fwdgrad::detail
