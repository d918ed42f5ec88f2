// Kernels that fill memory from a noise stream.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include "fwdgrad/kernels/stream.h"

struct CUstream_st;

namespace fwdgrad::detail {

/// The widest vectors make this many groups at once, so a multiple of it wastes no work.
inline constexpr int64_t kGroupsAtOnce = 2;

/// Fills `out` with the first values of `stream`, using the widest SIMD that this CPU has.
void fill_noise(const Stream& stream, std::span<float> out);

/// Noise is float32 whatever holds it.
inline void fill_noise(Stream stream, std::span<double> out) {
  std::array<float, kGroupsAtOnce * values_per_group(NoiseKind::kSign)> narrow;
  for (size_t first = 0; first < out.size(); first += narrow.size()) {
    const std::span piece(narrow.data(), std::min(narrow.size(), out.size() - first));
    fill_noise(stream, piece);
    std::ranges::copy(piece, &out[first]);
    stream.first_group += std::ssize(narrow) / values_per_group(stream.noise);
  }
}

/// The same values, one counter at a time.
inline void fill_noise_portably(const Stream& stream, std::span<float> out) {
  const int64_t size = std::ssize(out);
  for (int64_t counter = 0; counter < counters_for(stream.noise, size); ++counter) {
    write_counter(stream, counter, out.data(), size);
  }
}

/// Queues the filling of `out`, a `[members, size]` matrix in GPU memory. Row i comes from
/// `first` with its member raised by i. Defined only in builds with CUDA.
void fill_noise_on_gpu(const Stream& first, int64_t members, int64_t size, float* out,
                       CUstream_st* queue);

}  // namespace fwdgrad::detail
