// Draws one step's directions from a key.
#pragma once

#include <cstdint>
#include <memory>

#include "fwdgrad/core/directions.h"
#include "fwdgrad/core/key.h"
#include "fwdgrad/core/layout.h"
#include "fwdgrad/kernels/stream.h"
#include "fwdgrad/theory/distribution.h"

namespace fwdgrad::detail {

/// Everything that decides a step's directions, apart from the parameters' shapes.
struct Sampler {
  Distribution distribution = Distribution::kGaussian;
  int64_t population = 1;
  Key key;

  /// Whether a direction is its streams as they come, with no scaling or rotation.
  [[nodiscard]] bool entrywise() const {
    return distribution == Distribution::kGaussian || distribution == Distribution::kRademacher;
  }

  /// The noise behind one member's part for one parameter tensor.
  [[nodiscard]] Stream stream(int64_t member, size_t tensor) const {
    return {.noise = distribution == Distribution::kRademacher ? Noise::kSign : Noise::kNormal,
            .key = key.value,
            .member = static_cast<uint32_t>(member),
            .tensor = static_cast<uint32_t>(tensor)};
  }

  [[nodiscard]] std::unique_ptr<Directions> directions(Layout layout) const;
};

}  // namespace fwdgrad::detail
