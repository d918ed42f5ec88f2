// Philox4x32-10, the counter-based generator of Salmon, Moraes, Dror and Shaw, "Parallel random
// numbers: as easy as 1, 2, 3" (SC 2011). It maps a key and a counter to 128 random bits and has no
// state, so any part of any stream can be made on any thread or device.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define FWDGRAD_HOST_DEVICE __host__ __device__
#else
#define FWDGRAD_HOST_DEVICE
#endif

namespace fwdgrad::detail {

/// A Philox counter, or its output.
struct Words {
  uint32_t w0 = 0;
  uint32_t w1 = 0;
  uint32_t w2 = 0;
  uint32_t w3 = 0;

  bool operator==(const Words&) const = default;
};

inline constexpr int kPhiloxRounds = 10;
inline constexpr uint32_t kPhiloxMultiplier0 = 0xD2511F53;
inline constexpr uint32_t kPhiloxMultiplier1 = 0xCD9E8D57;
inline constexpr uint32_t kPhiloxKeyStep0 = 0x9E3779B9;
inline constexpr uint32_t kPhiloxKeyStep1 = 0xBB67AE85;

FWDGRAD_HOST_DEVICE constexpr uint32_t low_word(uint64_t x) { return static_cast<uint32_t>(x); }
FWDGRAD_HOST_DEVICE constexpr uint32_t high_word(uint64_t x) { return low_word(x >> 32); }

/// The low word of `key` is Philox's first key word.
FWDGRAD_HOST_DEVICE constexpr Words philox(uint64_t key, Words counter) {
  uint32_t key0 = low_word(key);
  uint32_t key1 = high_word(key);
  for (int round = 0; round < kPhiloxRounds; ++round) {
    const uint64_t product0 = uint64_t{kPhiloxMultiplier0} * counter.w0;
    const uint64_t product1 = uint64_t{kPhiloxMultiplier1} * counter.w2;
    counter = {.w0 = high_word(product1) ^ counter.w1 ^ key0,
               .w1 = low_word(product1),
               .w2 = high_word(product0) ^ counter.w3 ^ key1,
               .w3 = low_word(product0)};
    key0 += kPhiloxKeyStep0;
    key1 += kPhiloxKeyStep1;
  }
  return counter;
}

}  // namespace fwdgrad::detail
