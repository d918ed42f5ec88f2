// What a noise stream holds. This is the definition: the SIMD kernel is tested against it, and the
// portable and CUDA kernels call it.
//
// Counters are taken in groups of 16. A group's output is laid out in rows of 16 values, one from
// each counter, so a vector of any width up to 16 stores its lanes without shuffling them.
#pragma once

#include <cstdint>

#include "fwdgrad/kernels/box_muller.h"
#include "fwdgrad/kernels/philox.h"

namespace fwdgrad::detail {

/// Standard normals, or signs: +1 and -1 with equal odds.
enum class NoiseKind : uint8_t { kNormal, kSign };

/// The address of an endless sequence of independent values.
struct Stream {
  NoiseKind noise = NoiseKind::kNormal;
  uint64_t key = 0;
  uint32_t member = 0;
  uint32_t tensor = 0;
  /// The groups to skip, so that a long stream can be made in pieces.
  int64_t first_group = 0;
};

inline constexpr int64_t kGroupCounters = 16;

/// A counter gives four normals, or a sign for each of its 128 bits.
FWDGRAD_HOST_DEVICE constexpr int64_t values_per_counter(NoiseKind noise) {
  return noise == NoiseKind::kNormal ? 4 : 128;
}

FWDGRAD_HOST_DEVICE constexpr int64_t values_per_group(NoiseKind noise) {
  return kGroupCounters * values_per_counter(noise);
}

/// The number of counters, in whole groups, that the first `size` values of a stream need.
FWDGRAD_HOST_DEVICE constexpr int64_t counters_for(NoiseKind noise, int64_t size) {
  return (size + values_per_group(noise) - 1) / values_per_group(noise) * kGroupCounters;
}

/// Writes the values that one counter contributes to `out`, the first `size` values of `stream`.
FWDGRAD_HOST_DEVICE inline void write_counter(const Stream& stream, int64_t counter, float* out,
                                              int64_t size) {
  const int64_t absolute = counter + (stream.first_group * kGroupCounters);
  const Words words = philox(stream.key, {.w0 = low_word(absolute),
                                          .w1 = high_word(absolute),
                                          .w2 = stream.member,
                                          .w3 = stream.tensor});
  int64_t at =
      (counter / kGroupCounters * values_per_group(stream.noise)) + (counter % kGroupCounters);
  const auto write = [&](float value) {
    if (at < size) {
      out[at] = value;
    }
    at += kGroupCounters;
  };
  const auto write_normals = [&](NormalPair pair) {
    write(pair.first);
    write(pair.second);
  };
  const auto write_signs = [&](uint32_t word) {
    for (int bit = 31; bit >= 0; --bit) {
      write(((word >> bit) & 1) != 0 ? -1.0F : 1.0F);
    }
  };

  if (stream.noise == NoiseKind::kNormal) {
    write_normals(box_muller(words.w0, words.w1));
    write_normals(box_muller(words.w2, words.w3));
  } else {
    write_signs(words.w0);
    write_signs(words.w1);
    write_signs(words.w2);
    write_signs(words.w3);
  }
}

}  // namespace fwdgrad::detail
