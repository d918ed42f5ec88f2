// The spherical quadratic as a unit test for any gradient estimator, as Levi, Nabarro and van der
// Wilk propose.
//
// On y = |x|^2 / 2, a step of size alpha along an estimate h multiplies y, on average, by
// rho = 1 - 2 alpha a + alpha^2 b, where a = E[h.g] / |g|^2 and b = E|h|^2 / |g|^2. So samples of h
// at one point give the best learning rate, a / b, and the best rate, 1 - a^2 / b.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <iosfwd>

#include "fwdgrad/core/objective.h"
#include "fwdgrad/diagnostics/measured.h"
#include "fwdgrad/theory/optimum.h"

namespace fwdgrad {

/// Returns an estimate of the gradient of `loss` at `x`, with fresh noise on each call. `x` is the
/// same float64 tensor every time, `[D]`, and must be left as it was found.
using GradientEstimator = std::function<at::Tensor(const at::Tensor& x, const Objective& loss)>;

/// Set these by name.
struct SphericalTrialOptions {
  int64_t dimension = 100;
  /// That of the plain Gaussian FG to compare with. Choose it for equal cost.
  int64_t population = 1;
  /// Calls of the estimator: at least 10. All of its results are held at once.
  int64_t samples = 10'000;
  /// Decides x, a random point of length 1.
  uint64_t seed = 0;
};

struct SphericalTrialResult {
  /// |E h - g|^2 / |g|^2, estimated without bias, so it scatters about 0 for an unbiased estimator.
  Measured squared_bias;
  /// E|h - E h|^2 / |g|^2.
  Measured variance_constant;
  /// These are 0 and 1 if the estimate does not point downhill on average.
  Measured best_learning_rate;
  Measured best_rate;

  /// Plain FG's exact values. Its bias is zero.
  double plain_variance_constant = 0;
  theory::Optimum plain_best;
};

/// The rate holds for a whole descent only if the estimator acts alike at every point, so it says
/// nothing of one that learns: a guess would learn this one gradient, and look far too good.
SphericalTrialResult spherical_trial(const GradientEstimator& estimator,
                                     const SphericalTrialOptions& options = {});

/// Writes a table of the measured values beside plain FG's.
std::ostream& operator<<(std::ostream& stream, const SphericalTrialResult& result);

}  // namespace fwdgrad
