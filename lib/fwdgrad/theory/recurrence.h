// The second moments of a random linear step on two vectors, (x', m') = (B + N (P - I)) (x, m),
// where B and N are 2 by 2 and P has the variance constant c. They obey z' = A z, with
// A = Q(B) + c Q(N) and Q(M) the action of M on z = E(x.x, x.m, m.m).
#pragma once

#include <cstdint>

namespace fwdgrad::detail {

/// Rates crowd near 1, and critical damping halves the digits of an eigenvalue.
using Real = long double;

/// [p q; r s].
struct Step {
  Real p = 0;
  Real q = 0;
  Real r = 0;
  Real s = 0;
};

/// A's spectral radius, and 1 minus it, each to its own precision.
struct Radius {
  Real value = 0;
  Real gap = 0;
};

struct Recurrence {
  /// B - I, which keeps the digits of small steps.
  Step drift;
  /// N.
  Step noise;
  Real variance = 0;

  [[nodiscard]] bool deterministic() const;
  [[nodiscard]] Radius radius() const;
  /// E[x.x] after `steps`, from x.x = 1 and m = 0.
  [[nodiscard]] Real squared_length(int64_t steps) const;
};

}  // namespace fwdgrad::detail
