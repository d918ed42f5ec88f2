// Draws one step's directions from a key.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "fwdgrad/core/directions.h"
#include "fwdgrad/core/key.h"
#include "fwdgrad/core/layout.h"
#include "fwdgrad/kernels/stream.h"
#include "fwdgrad/noise/subspace.h"
#include "fwdgrad/theory/distribution.h"

namespace fwdgrad::detail {

/// Everything that decides a step's directions, apart from the parameters' shapes.
struct Sampler {
  Distribution distribution = Distribution::kGaussian;
  int64_t population = 1;
  Key key;
  /// Of each matrix's noise, or 0 for full rank.
  int64_t rank = 0;
  std::optional<Subspace> guide{};
  /// The number that member 0 has in the whole population, if this is a `part` of one.
  int64_t first_member = 0;

  /// Whether a direction is its streams as they come, with no scaling or rotation.
  [[nodiscard]] bool entrywise() const {
    return (distribution == Distribution::kGaussian || distribution == Distribution::kRademacher) &&
           rank == 0 && !guide;
  }

  /// The noise behind one member's part for one parameter tensor.
  [[nodiscard]] Stream stream(int64_t member, size_t tensor) const {
    return {.noise = distribution == Distribution::kRademacher ? Noise::kSign : Noise::kNormal,
            .key = key.value,
            .member = static_cast<uint32_t>(first_member + member),
            .tensor = static_cast<uint32_t>(tensor)};
  }

  /// Returns `count` members from `first` on, as a population of their own. It must be `entrywise`.
  [[nodiscard]] Sampler part(int64_t first, int64_t count) const {
    TORCH_INTERNAL_ASSERT(entrywise());
    Sampler result = *this;
    result.first_member += first;
    result.population = count;
    return result;
  }

  [[nodiscard]] std::unique_ptr<Directions> directions(Layout layout) const;

  /// The factors behind low-rank directions, as directions of their own. A q x p matrix becomes
  /// `[rank, q + p]`, which holds A^T beside R^T, and its noise is A R^T / sqrt(rank). A tensor of
  /// more dimensions is a matrix with the first as its rows, and a vector stays as it is.
  [[nodiscard]] std::unique_ptr<Directions> factors(Layout layout) const;
};

/// The key of an estimator's directions at one step.
constexpr Key directions_key(uint64_t seed, uint64_t step) {
  return Key{seed}.fold(Purpose::kDirections).fold(step);
}

}  // namespace fwdgrad::detail
