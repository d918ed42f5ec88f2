// How noisy a forward gradient is. With directions e_s and P = (1/S) sum e_s e_s^T, the estimate is
// P g, its mean is g, and its variance is c |g|^2. That constant c is all that convergence on a
// spherical quadratic depends on.
#pragma once

#include <cstdint>
#include <optional>

#include "fwdgrad/theory/distribution.h"

namespace fwdgrad::theory {

/// S directions in D dimensions.
struct Sampling {
  Distribution distribution = Distribution::kGaussian;
  int64_t dimension = 1;
  int64_t population = 1;
};

/// For symmetric M, E[P M P] = M + u tr(M) I + v M - w diag(M).
struct FourthMoments {
  double u = 0;
  double v = 0;
  double w = 0;
};

FourthMoments fourth_moments(const Sampling& sampling);

/// Returns c. With an `intrinsic_dimension`, only that many coordinates count: the gradient lies in
/// them, and so does the variance that matters (Eq. 22).
double variance_constant(const Sampling& sampling,
                         std::optional<int64_t> intrinsic_dimension = std::nullopt);

}  // namespace fwdgrad::theory
