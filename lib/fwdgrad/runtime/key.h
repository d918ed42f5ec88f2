// Keys, from which all of the library's randomness comes.
#pragma once

#include <cstdint>

#include "fwdgrad/kernels/philox.h"

namespace fwdgrad::detail {

/// What a seed is used for. Folding this in first keeps, say, a model's initial weights
/// independent of an estimator's directions when both are given the same seed.
enum class Purpose : uint8_t {
  kDirections,
  kResidual,
  kWeights,
  kBatchOrder,
  kRun,
  kSearch,
  kFork,
  kRounding,
  kAlongGuess,
  kGuessResidual,
  kSigma
};

/// Names a source of randomness. Different keys give independent noise.
struct Key {
  uint64_t value = 0;

  /// Returns the child of this key that `label` names.
  [[nodiscard]] constexpr Key fold(uint64_t label) const {
    // No noise stream uses this counter: a tensor's number never has all its bits set.
    const Words words = philox(value, {.w0 = low_word(label), .w1 = high_word(label), .w3 = ~0U});
    return {(uint64_t{words.w1} << 32) | words.w0};
  }

  [[nodiscard]] constexpr Key fold(Purpose purpose) const {
    return fold(static_cast<uint64_t>(purpose));
  }
};

}  // namespace fwdgrad::detail
