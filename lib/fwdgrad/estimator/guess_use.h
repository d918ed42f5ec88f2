// What an estimator does with its guess m. Equation numbers are Levi, Nabarro and van der Wilk's.
//
// A guess that learns from slopes has the population measured for it under every use.
#pragma once

#include <variant>

namespace fwdgrad {

/// m + P (g - m) (Eq. 44). It is as unbiased as the probe, and has less variance than plain FG
/// only where |g - m| < |g|.
struct ControlVariate {};

/// m itself (Eq. 53). Biased, with no variance of its own.
struct GuessAlone {};

/// Biased FG: the projection of g on m, (m.g / m.m) m, from one slope (Eq. 58). Zero if m is.
struct AlongGuess {};

/// The curvature-aware step (Appendix B): (m.g / m.H m) m, so that a learning rate of 1 lands on
/// the lowest point along m of a quadratic. The slope comes from the probe, and the curvature from
/// three more losses, `sigma` apart. It is zero where the curvature is not positive.
struct BestStepAlongGuess {
  double sigma = 1e-2;
};

using GuessUse = std::variant<ControlVariate, GuessAlone, AlongGuess, BestStepAlongGuess>;

}  // namespace fwdgrad
