// Checks that an estimator's options go together, and turns them into its noise.
#pragma once

#include <memory>

#include "fwdgrad/core/noise.h"
#include "fwdgrad/estimator/options.h"

namespace fwdgrad::detail {

struct Parts {
  std::shared_ptr<Noise> noise;
  /// Whether a user's noise has been seen to draw the same member twice. Copies share it.
  std::shared_ptr<bool> noise_repeats = std::make_shared<bool>(false);

  /// Throws if an option is out of range, or if the parts' traits do not go together.
  static Parts of(const EstimatorOptions& options);

  /// Returns the noise if it learns, and otherwise null.
  [[nodiscard]] LearningNoise* learner() const { return dynamic_cast<LearningNoise*>(noise.get()); }
};

/// Whether the guess is a `HeadBackpropGuess`.
bool backpropagates_head(const EstimatorOptions& options);

}  // namespace fwdgrad::detail
