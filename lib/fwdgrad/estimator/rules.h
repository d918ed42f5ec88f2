// Measures the population, and applies the task's rule to what it shows.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "fwdgrad/estimator/instrument.h"

namespace fwdgrad::detail {

struct Weighed {
  Measurement measured;
  /// `[S, ...]`, and zero for a member that failed, unless it is ranked.
  at::Tensor coefficients;
};

/// Returns the coefficients with which the directions sum to the estimate.
Weighed weigh(Instrument& instrument);

/// The estimate without a guess.
Estimate plain_estimate(Instrument& instrument);

/// `Projection`'s linear map from slopes to coefficients, over the members that did not fail.
class Projector {
 public:
  Projector(Instrument& instrument, const at::Tensor& measured_slopes);

  at::Tensor operator()(const at::Tensor& slopes) const;

 private:
  /// `[..., S, S]`.
  at::Tensor matrix_;
};

}  // namespace fwdgrad::detail
