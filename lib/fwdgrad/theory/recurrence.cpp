#include "fwdgrad/theory/recurrence.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

namespace fwdgrad::detail {
namespace {

using Matrix = std::array<std::array<Real, 3>, 3>;

constexpr Matrix kIdentity{{{1, 0, 0}, {0, 1, 0}, {0, 0, 1}}};

Matrix add(Matrix sum, const Matrix& term, Real scale = 1) {
  for (size_t i = 0; i < 9; ++i) {
    sum[i / 3][i % 3] += scale * term[i / 3][i % 3];
  }
  return sum;
}

Matrix multiply(const Matrix& left, const Matrix& right) {
  Matrix product{};
  for (size_t i = 0; i < 9; ++i) {
    for (size_t k = 0; k < 3; ++k) {
      product[i / 3][i % 3] += left[i / 3][k] * right[k][i % 3];
    }
  }
  return product;
}

Real corner_of_power(Matrix base, int64_t exponent) {
  Matrix power = kIdentity;
  for (; exponent > 0; exponent /= 2, base = multiply(base, base)) {
    power = exponent % 2 == 1 ? multiply(power, base) : power;
  }
  return power[0][0];
}

/// Q(M).
Matrix on_moments(Step step) {
  const auto [p, q, r, s] = step;
  return {
      {{p * p, 2 * p * q, q * q}, {p * r, (p * s) + (q * r), q * s}, {r * r, 2 * r * s, s * s}}};
}

/// Q(I + M) - I, with no cancellation when M is small.
Matrix change_of_moments(Step step) {
  const auto [p, q, r, s] = step;
  return add(on_moments(step), {{{2 * p, 2 * q, 0}, {r, p + s, q}, {0, 2 * r, 2 * s}}});
}

Step plus_identity(Step step) {
  return {.p = 1 + step.p, .q = step.q, .r = step.r, .s = 1 + step.s};
}

/// A maps covariances to covariances, so its spectral radius is itself an eigenvalue. To the right
/// of that, the characteristic polynomial rises and is convex, and Newton's method cannot
/// overshoot. The same goes for A - I.
Real rightmost_eigenvalue(const Matrix& m) {
  const auto minor = [&](size_t row, size_t left, size_t other_row, size_t right) {
    return (m[row][left] * m[other_row][right]) - (m[row][right] * m[other_row][left]);
  };
  const Real trace = m[0][0] + m[1][1] + m[2][2];
  const Real minors = minor(0, 0, 1, 1) + minor(0, 0, 2, 2) + minor(1, 1, 2, 2);
  const Real determinant =
      (m[0][0] * minor(1, 1, 2, 2)) - (m[0][1] * minor(1, 0, 2, 2)) + (m[0][2] * minor(1, 0, 2, 1));
  // Fujiwara's bound on the roots.
  Real x = 2 * std::max({std::abs(trace), std::sqrt(std::abs(minors)),
                         std::cbrt(std::abs(determinant))});
  while (true) {
    const Real value = ((((x - trace) * x) + minors) * x) - determinant;
    const Real slope = (((3 * x) - (2 * trace)) * x) + minors;
    const Real next = x - (value / slope);
    if (slope <= 0 || std::isnan(next) || next >= x) {
      return x;
    }
    x = next;
  }
}

/// With no noise, rho is the square of B's spectral radius. A's roots may then all coincide.
Radius deterministic_radius(Step drift) {
  const auto [p, q, r, s] = drift;
  const Real determinant = (p * s) - (q * r);
  const Real discriminant = ((p - s) * (p - s)) + (4 * q * r);
  if (discriminant < 0) {
    return {.value = 1 + p + s + determinant, .gap = -(p + s + determinant)};
  }
  const Real far = (p + s - std::sqrt(discriminant)) / 2;  // Every method has p + s < 0.
  const auto of = [](Real shift) {
    return Radius{.value = (1 + shift) * (1 + shift), .gap = -shift * (2 + shift)};
  };
  return std::ranges::min(of(far), of(determinant / far), {}, &Radius::gap);
}

}  // namespace

bool Recurrence::deterministic() const {
  return variance == 0 || (noise.p == 0 && noise.q == 0 && noise.r == 0 && noise.s == 0);
}

Radius Recurrence::radius() const {
  if (deterministic()) {
    return deterministic_radius(drift);
  }
  const Real gap =
      -rightmost_eigenvalue(add(change_of_moments(drift), on_moments(noise), variance));
  if (gap < 0.5) {
    return {.value = 1 - gap, .gap = gap};
  }
  const Real value =
      rightmost_eigenvalue(add(on_moments(plus_identity(drift)), on_moments(noise), variance));
  return {.value = value, .gap = 1 - value};
}

Real Recurrence::squared_length(int64_t steps) const {
  const Step mean = plus_identity(drift);
  Real result = 0;
  if (deterministic()) {
    // Squaring x itself keeps the digits of an oscillation as it passes through zero.
    result = corner_of_power({{{mean.p, mean.q, 0}, {mean.r, mean.s, 0}, {}}}, steps);
    result *= result;
  } else {
    result = corner_of_power(add(on_moments(mean), on_moments(noise), variance), steps);
  }
  return std::isnan(result) ? std::numeric_limits<Real>::infinity() : result;  // After an overflow.
}

}  // namespace fwdgrad::detail
