// How good an estimator is on your own model, at the point where it now stands.
#pragma once

#include <cstdint>
#include <functional>
#include <iosfwd>
#include <optional>
#include <vector>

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
  /// `variance` by theory, for ES as sigma goes to zero. docs/theory.md says where there is none.
  std::optional<double> predicted_variance;
};

/// Takes g BY BACKPROPAGATION, and compares fresh estimates of the same objective with it, all
/// under one dropout mask. The estimator, its guess and noise, the buffers and the global generator
/// are left as they were, so a run is the same with and without it. Independent problems count as
/// one vector. Throws if g is zero or not finite.
Diagnosis diagnose(const Estimator& estimator, const Objective& objective,
                   const DiagnoseOptions& options = {});

/// An estimate in any of the forms that a function may return it in.
struct EstimatedGradient {
  /// A tensor for each trainable parameter, with its shape.
  EstimatedGradient(std::vector<at::Tensor> gradients) : tensors(std::move(gradients)) {}
  EstimatedGradient(const Estimate& estimate) : tensors(estimate.gradients) {}
  /// All of those, each flattened, in order: `[D]`.
  EstimatedGradient(const at::Tensor& dense) : tensors{dense} {}

  std::vector<at::Tensor> tensors;
};

/// The same for a method that is no `Estimator`. `estimate` is called once for each sample. It must
/// use fresh noise each time, and may change the parameters only by rounding, which is undone. g is
/// the gradient in those of `parameters` that require gradients, or in all if none does. The
/// objective must be one scalar and draw no random numbers, so turn dropout off. No variance is
/// predicted.
Diagnosis diagnose(const std::function<EstimatedGradient()>& estimate,
                   const std::vector<at::Tensor>& parameters, const Objective& objective,
                   const DiagnoseOptions& options = {});

/// Writes it as a table.
std::ostream& operator<<(std::ostream& stream, const Diagnosis& diagnosis);

}  // namespace fwdgrad
