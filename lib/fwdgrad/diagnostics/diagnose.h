// How good an estimator is on your own model, at the point where it now stands.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <optional>

#include "fwdgrad/diagnostics/measured.h"
#include "fwdgrad/estimator/estimator.h"

namespace fwdgrad {

/// Set these by name.
struct DiagnoseOptions {
  /// Estimates to draw: at least 10. Ten sums of them are held at once, in float64.
  int64_t samples = 100;
};

/// Of an estimate h, against the gradient g.
struct Diagnosis {
  /// |g|.
  double gradient_norm = 0;
  /// E[h.g] / |g|^2, which is 1 for an unbiased estimator.
  Measured gain;
  /// |E h - g|^2 / |g|^2, estimated without bias, so it scatters about 0 for an unbiased estimator.
  Measured squared_bias;
  /// E|h - E h|^2 / |g|^2.
  Measured variance;
  /// The mean cosine of the angle from one estimate to g.
  Measured cosine;
  /// `variance` by theory, for ES as sigma goes to zero. docs/methods.md says where there is none.
  std::optional<double> predicted_variance;
};

/// Takes g BY BACKPROPAGATION, and compares fresh estimates of the same objective with it, all
/// under one dropout mask. The estimator, its guess, the buffers and the global generator are left
/// as they were, so a run is the same with and without it. Independent problems count as one
/// vector. Throws if g is zero or not finite.
Diagnosis diagnose(const Estimator& estimator, const Objective& objective,
                   const DiagnoseOptions& options = {});

/// Writes it as a table.
std::ostream& operator<<(std::ostream& stream, const Diagnosis& diagnosis);

}  // namespace fwdgrad
