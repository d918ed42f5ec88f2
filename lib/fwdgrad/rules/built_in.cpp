#include "fwdgrad/rules/built_in.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/linalg_eigh.h>

#include <cmath>

#include "fwdgrad/core/measurer.h"

namespace fwdgrad::detail {
namespace {

RuleTraits traits_of(MeanOfSlopes /*rule*/) {
  return {.unbiased = true, .linear = true, .averages = true};
}

at::Tensor coefficients_by(MeanOfSlopes /*rule*/, const Readings& readings) {
  const auto& slopes = readings.slopes();
  return usable(slopes) / slopes.isfinite().sum(-1, /*keepdim=*/true).clamp_min_(1);
}

RuleTraits traits_of(CentredRanks /*rule*/) { return {.min_losses = 2}; }

at::Tensor coefficients_by(CentredRanks /*rule*/, const Readings& readings) {
  const auto& losses = readings.losses();
  return readings.slopes_of(centred_ranks(losses.flatten(-2)).view_as(losses)) / losses.size(-1);
}

RuleTraits traits_of(Projection /*rule*/) {
  return {.unbiased = true, .linear = true, .projects = true, .needs_exact_slopes = true};
}

/// Projects on the span of the members that did not fail.
at::Tensor coefficients_by(Projection /*rule*/, const Readings& readings) {
  const auto& inverse = readings.inverse_gram();
  const auto spanned =
      (inverse * readings.gram()).sum({-2, -1}, /*keepdim=*/true).round().clamp_min(1);
  const auto slopes = usable(readings.slopes()).unsqueeze(-1).to(at::kDouble);
  return (inverse * readings.directions().dimension() / spanned).matmul(slopes).squeeze(-1);
}

RuleTraits traits_of(GaussNewton rule) {
  TORCH_CHECK_VALUE(std::isfinite(rule.damping) && rule.damping >= 0,
                    "fwdgrad::GaussNewton: damping must be finite and not negative, but is ",
                    rule.damping, ".");
  return {.needs_exact_slopes = true, .needs_curvature = true};
}

at::Tensor coefficients_by(GaussNewton rule, const Readings& readings) {
  const auto& slopes = readings.slopes();
  const auto [values, vectors] = at::linalg_eigh(readings.curvature());
  // Without damping, an eigenvalue that is only rounding would be taken for a flat direction.
  const double rounding = slopes.scalar_type() == at::kDouble ? kNegligibleEigenvalue : 1e-6;
  const auto damped = values + (rule.damping * values[-1]);
  const auto inverse = damped.reciprocal().masked_fill_(damped <= rounding * values[-1], 0);
  return vectors.mv(inverse * vectors.t().mv(usable(slopes).to(at::kDouble)));
}

template <typename Options>
class BuiltInRule final : public CoefficientRule {
 public:
  explicit BuiltInRule(Options options) : options_(options), traits_(traits_of(options)) {}

  [[nodiscard]] at::Tensor coefficients(const Readings& readings) const override {
    return coefficients_by(options_, readings);
  }
  [[nodiscard]] RuleTraits traits() const override { return traits_; }
  [[nodiscard]] std::string name() const override { return c10::demangle_type<Options>(); }

 private:
  Options options_;
  RuleTraits traits_;
};

}  // namespace

std::shared_ptr<const CoefficientRule> built_in_rule(const Rule& rule) {
  return std::visit(
      []<typename Options>(Options options) -> std::shared_ptr<const CoefficientRule> {
        return std::make_shared<BuiltInRule<Options>>(options);
      },
      rule);
}

}  // namespace fwdgrad::detail
