// A probe measures the slope of a loss f along a direction e. Equation numbers are those of Levi,
// Nabarro and van der Wilk, "On The Scalability Of Forward Gradients, Evolution Strategies, And
// Control Variates".
#pragma once

#include <optional>
#include <variant>
#include <vector>

namespace fwdgrad {

/// Forward gradients: the exact slope, by forward-mode differentiation (Eq. 1).
struct Dual {};

/// The sigma of an ES probe that was given none, until a step has measured one. That step keeps
/// this value if the loss is smooth around it.
inline constexpr double kUsualSigma = 1e-3;

/// Antithetic ES: (f(x + sigma e) - f(x - sigma e)) / (2 sigma), from two evaluations (Eq. 10).
/// It equals `Dual` on quadratics, and differs from it by O(sigma^2) on other smooth losses.
struct Antithetic {
  std::optional<double> sigma{};
};

/// One-sided ES: (f(x + sigma e) - f(x)) / sigma, with f(x) evaluated once for all directions.
struct OneSided {
  std::optional<double> sigma{};
};

/// Plain ES: f(x + sigma e) / sigma (Eq. 9). Its variance grows like (f(x) / sigma)^2.
struct Plain {
  std::optional<double> sigma{};
};

/// Leaves the choice to the method: `Antithetic{}` for `optim::LeanES` on weights, else `Dual`.
using DefaultProbe = std::monostate;

using Probe = std::variant<Dual, Antithetic, OneSided, Plain, DefaultProbe>;

namespace detail {

/// An ES probe as a finite difference: slope = (f(x + steps[0] e) - reference) / span. The
/// reference is the loss at the second step if there is one, else f(x) if `centred`, else zero.
struct Stencil {
  std::vector<double> steps;
  bool centred = false;
  double span = 0;

  /// Whether the probe finds f(x) itself, as `Dual` and `OneSided` do.
  [[nodiscard]] bool sees_centre() const { return steps.empty() || centred; }
};

/// Returns a stencil with no steps for FG. Throws if sigma is not finite and positive.
Stencil stencil_of(const Probe& probe);

/// Returns the probe's sigma, or 0 for `Dual`.
double sigma_of(const Probe& probe);

/// Whether the probe is one of ES that was given no sigma.
bool lacks_sigma(const Probe& probe);

/// Returns a probe of the same kind with another sigma. Throws for `Dual`, and as `stencil_of`.
Probe with_sigma(Probe probe, double sigma);

}  // namespace detail
}  // namespace fwdgrad
