#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "apps/paper_figures/descents.h"
#include "apps/paper_figures/figures.h"
#include "apps/paper_figures/rate_map.h"
#include "fwdgrad/theory/search.h"

namespace fwdgrad::apps {
namespace {

/// A learned control variate, with the paper's beta and the range to search for a better one.
struct Learned {
  Method method;
  double beta;
  Range search;
};

constexpr Range kVectorBetas{.low = 1e-3, .high = 0.1};
constexpr Learned kDiagonal{
    .method = Method::kDiagonalControl, .beta = 0.005, .search = kVectorBetas};
constexpr Learned kBias{.method = Method::kBiasControl, .beta = 0.00464, .search = kVectorBetas};
constexpr Learned kBoth{
    .method = Method::kDiagonalAndBiasControl, .beta = 0.00774, .search = kVectorBetas};
constexpr Learned kDense{
    .method = Method::kDenseControl, .beta = 7.74e-5, .search = {.low = 1e-5, .high = 1e-3}};

Descents descend_with(const Simulate& simulate, Method method, double beta,
                      Start start = Start::kOnes) {
  return {simulate,
          {.method = method,
           .beta = beta,
           .start = start,
           .learning_rates = detail::geometric_grid(5e-4, 0.02, 20)}};
}

/// A run in a few hundred escapes, so this does not ask for all ten.
void claim_overflow(Claims& claims, const Descents& descents) {
  const auto overflows = std::ranges::count(descents.runs(descents.size() - 1), HUGE_VAL) +
                         std::ranges::count(descents.runs(descents.size() - 2), HUGE_VAL);
  claims.at_least(descents.label() + ": overflows in 10 runs at the top lrs", 8,
                  static_cast<double>(overflows));
}

}  // namespace

FigureResult figure4(const Simulate& simulate) {
  FigureResult result{
      .figure = {.title = "Figure 4. Of the control variates only the diagonal one helps, and only "
                          "from some starts. D = 100, S = 1, 5000 steps.",
                 .columns = 2}};
  const RateMap map(theory::Method::kBootstrappedControl, 100, {.low = 0.001, .high = 0.02},
                    {.low = 1e-5, .high = 1});
  const Range shown{.low = 0.98, .high = 1.01};
  result.figure.panels = {map.against_alpha("bootstrapped; dashed: FG's best", shown),
                          map.against_beta("the same, against β", shown)};
  map.record(result, 1, "fg+bootstrap");

  const auto learned = [&](Learned form) { return descend_with(simulate, form.method, form.beta); };
  const auto fg = descend_with(simulate, Method::kForwardGradient, 0);
  const auto diagonal = learned(kDiagonal);
  const auto bias = learned(kBias);
  const auto both = learned(kBoth);
  const auto dense = learned(kDense);
  add_panel(result, {.title = "learned, from all ones; lines end at overflow",
                     .logarithmic = false,
                     .floor = -80,
                     .methods = {&fg, &diagonal, &bias, &both, &dense}});
  const auto fg_on_axis = descend_with(simulate, Method::kForwardGradient, 0, Start::kFirstAxis);
  const auto on_axis = descend_with(simulate, kDiagonal.method, kDiagonal.beta, Start::kFirstAxis);
  add_panel(result, {.title = "not in the paper: from e₁",
                     .logarithmic = false,
                     .floor = -25,
                     .methods = {&fg_on_axis, &on_axis}});
  explain_marks(result.figure);

  Claims& claims = result.claims;
  claims.number("4.1");
  map.claim_best(claims, {.alpha = 0.0065281, .beta = 0.0135305, .rho = 0.991410788571});
  claims.number("4.2");
  fg.claim_best(claims, "", -19.9, 0.7, 0.0092);
  dense.claim_best(claims, "", -20.0, 0.7, 0.0092);
  both.claim_best(claims, "", -18.3, 0.7, 0.0076);
  bias.claim_best(claims, "", -9.3, 0.7, 0.0051);
  // A run in a few hundred overflows there, which would make the mean infinite.
  auto at_largest = diagonal.runs(diagonal.size() - 1);
  std::ranges::sort(at_largest);
  claims.near("median lg y of FG+diag at 0.02", -71, 7,
              std::log10(at_largest[at_largest.size() / 2]));
  claims.that("FG is unstable at 0.02", fg.mean(fg.size() - 1) > fg.first_loss());
  claims.number("4.3");
  claim_overflow(claims, dense);
  claim_overflow(claims, both);
  claims.number("4.4");
  on_axis.claim_best(claims, ", from e1", -22.15, 0.7);
  fg_on_axis.claim_best(claims, ", from e1", -21.85, 0.7);
  return result;
}

FigureResult beta_search(const Simulate& simulate) {
  FigureResult result{
      .figure = {.title = "The search for each learned control variate's β. D = 100, S = 1."}};
  Panel panel{.title = "at the best learning rate, 5000 steps from all ones",
              .x = {.label = "β", .range = {.low = 8e-6, .high = 0.12}, .logarithmic = true},
              .y = loss_axis({.low = -80, .high = 0})};
  result.claims.number("4.2");
  for (const auto& form : {kDiagonal, kBias, kBoth, kDense}) {
    const Style style{.mark = Mark::kLineAndDots, .group = 2 + panel.series.size()};
    Series bests{.style = style};
    for (const double beta : detail::geometric_grid(form.search.low, form.search.high, 10)) {
      const auto descents = descend_with(simulate, form.method, beta);
      descents.record(result, 1);
      bests.points.push_back({.x = beta, .y = descents.best()});
    }
    const auto label = std::string(traits(form.method).label);
    const Point best = std::ranges::min(bests.points, {}, &Point::y);
    const auto distance = [&](Point point) { return std::abs(std::log(point.x / form.beta)); };
    // The dense form does equally well at any small beta, so its best one is down to chance.
    const Point nearest = std::ranges::min(bests.points, {}, distance);
    result.claims.add(
        label + ": the best beta", fmt::format("{} within 3x, or a tie", form.beta),
        fmt::format("{:.3g}, lg y {:.1f}", best.x, best.y),
        std::isfinite(best.y) && (distance(best) < std::log(3) || nearest.y < best.y + 1));
    result.figure.legend.push_back({.style = style, .label = label});
    panel.series.push_back(std::move(bests));
  }
  result.figure.panels = {panel};
  return result;
}

}  // namespace fwdgrad::apps
