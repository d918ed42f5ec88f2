// Exact convergence on the spherical quadratic y = |x|^2 / 2 (Levi, Nabarro and van der Wilk,
// Eqs. 17-27, 208, 226, 275 and 295).
//
// Each method keeps a position x and a vector m that starts at zero. The three second moments
// z = E(x.x, x.m, m.m) then obey z' = A z exactly. So E[y_T] comes from the T-th power of A, and
// the rate is its spectral radius.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>

#include "fwdgrad/theory/optimum.h"
#include "fwdgrad/theory/variance.h"

namespace fwdgrad::theory {

/// docs/methods.md gives each one's update.
enum class Method : uint8_t {
  kBackprop,
  kForwardGradient,
  kMomentum,
  kBootstrappedControl,
  kBiasControl,
  /// FG with the idealised synthetic gradient as its control variate.
  kSyntheticControl,
  /// The idealised synthetic gradient alone.
  kSynthetic,
  /// Biased FG along the idealised synthetic gradient. From m = 0 this is exact gradient descent.
  kBiased,
};

/// Whether the method draws directions, so that the variance constant matters.
bool is_random(Method method);
/// Whether its rate depends on beta.
bool uses_beta(Method method);

/// Set these by name.
struct SphericalOptions {
  Method method = Method::kForwardGradient;
  /// c, from `variance_constant`. Every random method needs it, and only plain FG's may be that of
  /// an intrinsic dimension.
  double variance = std::numeric_limits<double>::quiet_NaN();
  /// The weight of the new term in m: above 0 and at most 1.
  double beta = 1;
};

/// One method on the spherical quadratic. Arguments out of range throw `std::invalid_argument`.
class Spherical {
 public:
  explicit Spherical(const SphericalOptions& options);

  /// rho, the factor on E[y] per step once the transient has passed. Below 1, E[y] converges.
  [[nodiscard]] double rate(double learning_rate) const;

  /// 1 - rho, to full precision even where rho rounds to 1.
  [[nodiscard]] double gap(double learning_rate) const;

  /// rho is below 1 for the learning rates under this. It is 0 if there are none.
  [[nodiscard]] double stability_limit() const;

  /// The lowest rho, or nothing if no learning rate is stable.
  [[nodiscard]] std::optional<Optimum> best() const;

  /// E[y_T] / y_0, transient included.
  [[nodiscard]] double expected_loss_ratio(double learning_rate, int64_t steps) const;

  /// The number of steps from which E[y] / y_0 stays at or below `target`, which is between 0 and
  /// 1. Returns nothing if rho is not below 1, or it takes over about 1e18 steps. If E[y]
  /// oscillates for over 4,096 steps, its last peaks above the target may be missed.
  [[nodiscard]] std::optional<int64_t> steps_to_reach(double learning_rate, double target) const;

 private:
  SphericalOptions options_;
};

/// Set these by name.
struct RateGoal {
  /// The wanted rho: from 0 to below 1.
  double rate = 0.99;
  Method method = Method::kForwardGradient;
  double beta = 1;
  Distribution distribution = Distribution::kGaussian;
  int64_t dimension = 1;
  /// For plain FG, as in `variance_constant`.
  std::optional<int64_t> intrinsic_dimension{};
};

/// The smallest population whose best rate reaches the goal, or nothing if none up to 2^53 does.
std::optional<int64_t> population_needed(const RateGoal& goal);

}  // namespace fwdgrad::theory
