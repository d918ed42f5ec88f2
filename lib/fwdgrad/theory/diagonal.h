// Exact convergence of FG on y = sum lambda_i x_i^2 / 2. With the fourth moments u, v and w, and
// the learning rate alpha, s_i = E[x_i^2] obeys
//
//   s_i' = ((1 - alpha lambda_i)^2 + alpha^2 (v - w) lambda_i^2) s_i + alpha^2 u sum lambda_j^2
//   s_j.
//
// All but Rademacher directions look the same from every angle, so with them this covers any convex
// quadratic, in its eigenvectors' coordinates.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "fwdgrad/theory/optimum.h"
#include "fwdgrad/theory/variance.h"

namespace fwdgrad::theory {

/// Set these by name.
struct DiagonalOptions {
  /// None is negative, and one at least is positive. Zeros are flat directions.
  std::vector<double> eigenvalues{};
  Distribution distribution = Distribution::kGaussian;
  int64_t population = 1;
};

/// Its functions mean what `Spherical`'s do. Each costs a few passes over the eigenvalues.
class Diagonal {
 public:
  explicit Diagonal(const DiagonalOptions& options);

  [[nodiscard]] double rate(double learning_rate) const { return 1 - gap(learning_rate); }
  [[nodiscard]] double gap(double learning_rate) const;
  [[nodiscard]] double stability_limit() const;
  [[nodiscard]] Optimum best() const;

  /// E[y_T] itself, from x_0 = `start`. It costs a pass for each step.
  [[nodiscard]] double expected_loss(double learning_rate, int64_t steps,
                                     std::span<const double> start) const;

 private:
  /// The share of s_i that a step takes away, before the noise that all coordinates share.
  [[nodiscard]] double own_gap(double step) const;
  /// Whether 1 - rho is above `gap`.
  [[nodiscard]] bool gap_exceeds(double learning_rate, double gap) const;

  std::vector<double> eigenvalues_;
  FourthMoments moments_;
};

}  // namespace fwdgrad::theory
