// A bound for FG on any L-smooth objective that meets the Polyak-Lojasiewicz inequality,
// |g|^2 >= 2 mu (f - inf f) (Levi, Nabarro and van der Wilk, Eqs. 29-34):
//
//     E[f(x_T) - inf f] <= rho^T (f(x_0) - inf f),   rho = 1 - 2 mu alpha + mu L (1 + c) alpha^2.
//
// It needs alpha <= 2 / (L (1 + c)), which the paper leaves out.
#pragma once

#include "fwdgrad/theory/optimum.h"

namespace fwdgrad::theory {

/// Set these by name.
struct PlOptions {
  /// L.
  double smoothness = 1;
  /// Positive, and at most L.
  double mu = 1;
  /// c, at the full dimension. 0 gives the bound for exact gradients.
  double variance = 0;
};

class PlBound {
 public:
  explicit PlBound(const PlOptions& options);

  /// The bound's rho. Throws past `limit()`, where the formula bounds nothing.
  [[nodiscard]] double rate(double learning_rate) const;

  /// The largest learning rate that the bound covers.
  [[nodiscard]] double limit() const;

  /// Where the bound is tightest.
  [[nodiscard]] Optimum best() const;

 private:
  PlOptions options_;
};

}  // namespace fwdgrad::theory
