// Noise streams on a GPU: a thread for each counter.
#include <algorithm>

#include "fwdgrad/kernels/noise.h"

namespace fwdgrad::detail {
namespace {

constexpr int64_t kBlockThreads = 256;
constexpr int64_t kMaxGridRows = 65535;

__global__ void fill_rows(Stream first, int64_t members, int64_t size, float* out) {
  const int64_t counter = (blockIdx.x * kBlockThreads) + threadIdx.x;
  for (int64_t row = blockIdx.y; row < members; row += gridDim.y) {
    Stream stream = first;
    stream.member += row;
    write_counter(stream, counter, out + (row * size), size);
  }
}

}  // namespace

void fill_noise_on_gpu(const Stream& first, int64_t members, int64_t size, float* out,
                       CUstream_st* queue) {
  const dim3 grid((counters_for(first.noise, size) + kBlockThreads - 1) / kBlockThreads,
                  std::min(members, kMaxGridRows));
  fill_rows<<<grid, kBlockThreads, 0, queue>>>(first, members, size, out);
}

}  // namespace fwdgrad::detail
