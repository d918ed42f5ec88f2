#include <algorithm>
#include <cmath>

#include "apps/paper_figures/descents.h"
#include "apps/paper_figures/figures.h"
#include "apps/paper_figures/rate_map.h"
#include "fwdgrad/theory/search.h"

namespace fwdgrad::apps {

FigureResult figure3(const Simulate& simulate) {
  FigureResult result{
      .figure = {.title = "Figure 3. Neither momentum nor Adam helps FG. D = 100, S = 1.",
                 .columns = 3}};
  const RateMap map(theory::Method::kMomentum, 100, {.low = 0.001, .high = 0.02},
                    {.low = 1e-5, .high = 1});
  const Range shown{.low = 0.988, .high = 1.002};
  result.figure.panels = {map.against_alpha("momentum; dashed: FG's best", shown),
                          map.against_beta("the same, against β", shown)};
  map.record(result, 1, "fg+momentum");

  const auto descend = [&](Method method, OptimizerKind optimizer, double beta = 0) {
    return Descents(simulate, {.method = method,
                               .optimizer = optimizer,
                               .beta = beta,
                               .learning_rates = detail::geometric_grid(5e-4, 0.02, 20)});
  };
  const auto bp = descend(Method::kBackprop, OptimizerKind::kSgd);
  const auto fg = descend(Method::kForwardGradient, OptimizerKind::kSgd);
  const auto light = descend(Method::kForwardGradient, OptimizerKind::kMomentum, 0.02);
  const auto heavy = descend(Method::kForwardGradient, OptimizerKind::kMomentum, 0.005);
  const auto adam = descend(Method::kForwardGradient, OptimizerKind::kAdam);
  add_panel(result, {.title = "after 5000 steps", .methods = {&bp, &fg, &light, &heavy, &adam}});
  explain_marks(result.figure);

  Claims& claims = result.claims;
  claims.number("3.1");
  map.claim_best(claims, {.alpha = 0.0096745, .beta = 1, .rho = 0.990197786775});
  claims.that("the best rho falls as beta rises",
              std::ranges::is_sorted(map.best_by_beta(), std::greater{}, &RateMap::Entry::rho));
  claims.number("3.2");
  fg.claim_best(claims, "", -21.85, 0.7, 0.0092);
  light.claim_best(claims, "", -16.95, 0.7, 0.0062);
  heavy.claim_best(claims, "", -8.6, 0.7, 0.0029);
  adam.claim_best(claims, "", -11.3, 0.7, 0.0013);
  bp.claim_best(claims, "", -88.04, 0.01);
  const Range everywhere{.low = -HUGE_VAL, .high = HUGE_VAL};
  claims.at_most("BP's lg y from (1 - lr)^2T / 2", 1e-9, bp.gap_to_theory(everywhere));
  claims.that("plain FG beats its variants",
              fg.best() < std::min({light.best(), heavy.best(), adam.best()}));
  claims.number("3.3");
  for (const auto* method : {&fg, &light, &heavy}) {
    claims.at_most(method->label() + ": mean lg y from lg E[y]", 1,
                   method->gap_to_theory(everywhere));
  }
  return result;
}

}  // namespace fwdgrad::apps
