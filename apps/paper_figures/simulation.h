// A batch of descents on a quadratic, as data.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "apps/support/training/method.h"

namespace fwdgrad::apps {

enum class Start : uint8_t { kFirstAxis, kOnes, kRandomUnit };

/// One method at each of several learning rates, with one Gaussian direction a step, in float64.
struct Simulation {
  Method method = Method::kForwardGradient;
  OptimizerKind optimizer = OptimizerKind::kSgd;
  /// The guess's, or momentum's.
  double beta = 0;
  int64_t dimension = 100;
  /// The eigenvalues rise from this to 1, evenly in their logarithm.
  double smallest_eigenvalue = 1;
  Start start = Start::kFirstAxis;
  /// Whether the synthetic guess starts on the second axis, and not at zero.
  bool misaligned = false;
  int64_t steps = 5000;
  std::vector<double> learning_rates{};
  int64_t repeats = 5;

  [[nodiscard]] bool random() const {
    return traits(method).has_population || start == Start::kRandomUnit;
  }

  /// A run that is not random is made once.
  [[nodiscard]] int64_t runs() const { return random() ? repeats : 1; }
};

/// y_T, with a row for each learning rate and a column for each run. Infinite if the run diverged.
using FinalLosses = std::vector<std::vector<double>>;

using Simulate = std::function<FinalLosses(const Simulation&)>;

}  // namespace fwdgrad::apps
