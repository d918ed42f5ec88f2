#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "apps/paper_figures/descents.h"
#include "apps/paper_figures/figures.h"
#include "fwdgrad/theory/search.h"

namespace fwdgrad::apps {
namespace {

/// Below this lg y, float64 starts to lose digits.
constexpr double kUnderflow = -300;

/// A panel of the paper's, with each method's best lg y.
struct BiasedPanel {
  double beta;
  int64_t steps;
  double fg;
  double both;
  double sg;
  double bfg;
  /// Where rounding stalls BFG if it does not start on an axis.
  double stall;
};

constexpr BiasedPanel kSlowGuess{.beta = 0.001,
                                 .steps = 5000,
                                 .fg = -21.65,
                                 .both = -5.98,
                                 .sg = -4.49,
                                 .bfg = kUnderflow,
                                 .stall = -32};
constexpr BiasedPanel kFastGuess{.beta = 0.1,
                                 .steps = 500,
                                 .fg = -2.45,
                                 .both = -10.66,
                                 .sg = -23.75,
                                 .bfg = -155.20,
                                 .stall = -40};

Simulation simulation_of(const BiasedPanel& panel, Method method, Start start = Start::kFirstAxis) {
  return {.method = method,
          .beta = traits(method).has_guess ? panel.beta : 0,
          .start = start,
          .steps = panel.steps,
          .learning_rates = detail::geometric_grid(0.001, 0.3, 20)};
}

double gap_to_gradient_descent(const Descents& descents) {
  const auto steps = static_cast<double>(descents.simulation().steps);
  double widest = 0;
  for (size_t i = 0; i < descents.size(); ++i) {
    const double exact =
        descents.first_loss() + (2 * steps * std::log10(1 - descents.learning_rate(i)));
    widest = std::max(widest, exact > kUnderflow ? std::abs(descents.mean(i) - exact) : 0);
  }
  return widest;
}

/// Returns FG's descents.
Descents compare_four(const Simulate& simulate, const BiasedPanel& panel, FigureResult& result) {
  Descents fg(simulate, simulation_of(panel, Method::kForwardGradient));
  const Descents both(simulate, simulation_of(panel, Method::kSyntheticControl));
  const Descents sg(simulate, simulation_of(panel, Method::kSynthetic));
  const Descents bfg(simulate, simulation_of(panel, Method::kBiased));
  const Descents generic(simulate, simulation_of(panel, Method::kBiased, Start::kRandomUnit));
  add_panel(result, {.title = fmt::format("β = {}, {} steps", panel.beta, panel.steps),
                     .methods = {&fg, &both, &sg, &bfg}});
  generic.record(result, 0);

  const auto where = fmt::format(", beta {}", panel.beta);
  Claims& claims = result.claims;
  claims.number("7.1");
  fg.claim_best(claims, where, panel.fg, 0.7);
  both.claim_best(claims, where, panel.both, 0.7);
  sg.claim_best(claims, where, panel.sg, 0.01);
  if (panel.bfg == kUnderflow) {
    claims.at_most("best lg y of " + bfg.label() + where, kUnderflow, bfg.best());
  } else {
    bfg.claim_best(claims, where, panel.bfg, 0.01);
  }
  const auto [ahead, behind] =
      panel.fg < panel.sg ? std::pair(fg.best(), sg.best()) : std::pair(sg.best(), fg.best());
  claims.that(fmt::format("BFG beats {} beats FG+SG beats {}{}", panel.fg < panel.sg ? "FG" : "SG",
                          panel.fg < panel.sg ? "SG" : "FG", where),
              bfg.best() < ahead && ahead < both.best() && both.best() < behind);
  claims.number("7.2");
  const Range converging{.low = -HUGE_VAL, .high = fg.first_loss()};
  claims.at_most("FG: mean lg y from lg E[y]" + where, 1.5, fg.gap_to_theory(converging));
  claims.at_most("FG+SG: mean lg y from lg E[y]" + where, 1.5, both.gap_to_theory(converging));
  claims.at_most("SG: lg y from its recurrence" + where, 1e-8,
                 sg.gap_to_theory({.low = -HUGE_VAL, .high = HUGE_VAL}));
  claims.number("7.3");
  claims.at_most("BFG: lg y from gradient descent's" + where, 1e-9, gap_to_gradient_descent(bfg));
  claims.near("BFG stalls from a random start" + where, panel.stall, 3, generic.best());
  return fg;
}

}  // namespace

FigureResult figure7(const Simulate& simulate) {
  FigureResult result{
      .figure = {.title = "Figure 7. Biased FG wins while its guess is parallel to the gradient, "
                          "and not otherwise. D = 100, S = 1.",
                 .columns = 2}};
  const auto fg = compare_four(simulate, kSlowGuess, result);
  compare_four(simulate, kFastGuess, result);

  auto simulation = simulation_of(kSlowGuess, Method::kBiased);
  simulation.misaligned = true;
  const Descents misaligned(simulate, simulation);
  add_panel(result, {.title = "not in the paper: β = 0.001, first guess e₂",
                     .floor = -25,
                     .methods = {&fg, &misaligned}});

  const auto ill_conditioned = [&](Method method) {
    auto stretched = simulation_of(kSlowGuess, method, Start::kOnes);
    stretched.smallest_eigenvalue = 0.1;
    return Descents(simulate, stretched);
  };
  const auto stretched_fg = ill_conditioned(Method::kForwardGradient);
  const auto stretched_bfg = ill_conditioned(Method::kBiased);
  add_panel(result, {.title = "not in the paper: β = 0.001, condition number 10",
                     .floor = -15,
                     .methods = {&stretched_fg, &stretched_bfg}});
  explain_marks(result.figure);

  result.claims.number("7.4");
  misaligned.claim_best(result.claims, ", first guess e2", -2.52, 0.01);
  stretched_bfg.claim_best(result.claims, ", ill-conditioned", -2.76, 0.01);
  stretched_fg.claim_best(result.claims, ", ill-conditioned", -12.2, 0.7);
  return result;
}

}  // namespace fwdgrad::apps
