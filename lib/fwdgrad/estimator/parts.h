// Checks that an estimator's options go together, and turns them into its noise.
#pragma once

#include <memory>

#include "fwdgrad/core/noise.h"
#include "fwdgrad/estimator/options.h"

namespace fwdgrad::detail {

/// What the gradient of a `HeadBackpropGuess` serves as.
enum class HeadUse : uint8_t {
  kNone,
  kGuess,
  /// The step's whole estimate, so that nothing is drawn or measured.
  kSource,
};

struct Parts {
  std::shared_ptr<Noise> noise;
  HeadUse head = HeadUse::kNone;
  /// Whether a user's noise has been seen to draw the same member twice. Copies share it.
  std::shared_ptr<bool> noise_repeats = std::make_shared<bool>(false);

  /// Throws if an option is out of range, or if the parts' traits do not go together.
  static Parts of(const EstimatorOptions& options);

  /// Returns the noise if it learns, and otherwise null.
  [[nodiscard]] LearningNoise* learner() const { return dynamic_cast<LearningNoise*>(noise.get()); }
};

}  // namespace fwdgrad::detail
