#include "fwdgrad/rules/built_in.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/linalg_eigh.h>

#include <cmath>

#include "fwdgrad/core/measurer.h"

namespace fwdgrad {

using detail::usable;

at::Tensor MeanOfSlopes::coefficients(const Readings& readings) {
  const auto& slopes = readings.slopes();
  return usable(slopes) / slopes.isfinite().sum(-1, /*keepdim=*/true).clamp_min_(1);
}

at::Tensor CentredRanks::coefficients(const Readings& readings) {
  const auto& losses = readings.losses();
  return readings.slopes_of(centred_ranks(losses.flatten(-2)).view_as(losses)) / losses.size(-1);
}

// It projects on the span of the members that did not fail.
at::Tensor Projection::coefficients(const Readings& readings) {
  const auto& inverse = readings.inverse_gram();
  const auto spanned =
      (inverse * readings.gram()).sum({-2, -1}, /*keepdim=*/true).round().clamp_min(1);
  const auto slopes = usable(readings.slopes()).unsqueeze(-1).to(at::kDouble);
  return (inverse * readings.directions().dimension() / spanned).matmul(slopes).squeeze(-1);
}

RuleTraits GaussNewton::traits() const {
  TORCH_CHECK_VALUE(std::isfinite(damping) && damping >= 0,
                    "fwdgrad::GaussNewton: damping must be finite and not negative, but is ",
                    damping, ".");
  return {.needs_exact_slopes = true, .needs_curvature = true};
}

at::Tensor GaussNewton::coefficients(const Readings& readings) const {
  const auto& slopes = readings.slopes();
  const auto [values, vectors] = at::linalg_eigh(readings.curvature());
  // Without damping, an eigenvalue that is only rounding would be taken for a flat direction.
  const double rounding =
      slopes.scalar_type() == at::kDouble ? detail::kNegligibleEigenvalue : 1e-6;
  const auto damped = values + (damping * values[-1]);
  const auto inverse = damped.reciprocal().masked_fill_(damped <= rounding * values[-1], 0);
  return vectors.mv(inverse * vectors.t().mv(usable(slopes).to(at::kDouble)));
}

}  // namespace fwdgrad
