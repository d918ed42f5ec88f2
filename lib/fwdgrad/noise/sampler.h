// The address of standard noise, by which kernels can draw it without making a tensor of it.
#pragma once

#include <cstdint>
#include <memory>

#include "fwdgrad/core/noise.h"
#include "fwdgrad/kernels/stream.h"
#include "fwdgrad/noise/seeded.h"
#include "fwdgrad/runtime/key.h"

namespace fwdgrad::detail {

constexpr bool has_independent_entries(Distribution distribution) {
  return distribution == Distribution::kGaussian || distribution == Distribution::kRademacher;
}

/// Everything that decides standard directions, apart from the shapes of the perturbed tensors.
struct Sampler {
  Distribution distribution = Distribution::kGaussian;
  int64_t population = 1;
  Key key;
  /// The number of outer products in each matrix's low-rank noise, or 0 for dense noise.
  int64_t factors = 0;
  /// The number that member 0 has in the whole population, if this is a `part` of one.
  int64_t first_member = 0;

  /// Returns the sampler that made `directions`, or null if they are not standard.
  static const Sampler* of(const Directions& directions);

  /// Whether a direction is its streams as they come, with no scaling or rotation.
  [[nodiscard]] bool entrywise() const {
    return has_independent_entries(distribution) && factors == 0;
  }

  /// The noise behind one member's part for one tensor.
  [[nodiscard]] Stream stream(int64_t member, size_t tensor) const {
    return {
        .noise = distribution == Distribution::kRademacher ? NoiseKind::kSign : NoiseKind::kNormal,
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

  [[nodiscard]] std::shared_ptr<const Directions> directions(Layout layout) const;

  /// Where the noise of some `members` for the tensor in `place` is drawn from.
  [[nodiscard]] NoiseSource source(const Layout& layout, size_t place, Members members) const {
    return {.stream = stream(members.first, place),
            .members = members.count,
            .entry = layout.entries[place],
            .device = layout.device};
  }
};

/// Throws, in the name of `caller`, unless there is standard noise of this distribution and rank.
void check_low_rank(const char* caller, Distribution distribution, int64_t factors);

/// The noise that the options `distribution` and `rank` stand for.
std::shared_ptr<Noise> standard_noise(Distribution distribution, int64_t factors);

}  // namespace fwdgrad::detail
