#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "apps/paper_figures/figures.h"
#include "apps/paper_figures/rate_map.h"

namespace fwdgrad::apps {
namespace {

using Bests = std::vector<RateMap::Entry>;

constexpr std::array<int64_t, 7> kDimensions = {1, 3, 10, 30, 100, 300, 1000};
/// At beta = 0.1, which is this point of the grid.
constexpr size_t kTenth = 66;
constexpr std::array kAlphasAtTenth = {0.284804, 0.187382, 0.093260, 0.053367,
                                       0.032745, 0.020092, 0.012328};
constexpr std::array kRhosAtTenth = {0.843243, 0.868069, 0.902922, 0.930132,
                                     0.953170, 0.968598, 0.980456};

void draw_bests(const Bests& bests, size_t group, FigureResult& result) {
  const Style style{.mark = Mark::kLine, .group = group};
  const int64_t dimension = kDimensions.at(group);
  auto& alphas = result.figure.panels[0].series.emplace_back(Series{.style = style});
  auto& rhos = result.figure.panels[1].series.emplace_back(Series{.style = style});
  for (const auto best : bests) {
    alphas.points.push_back({.x = best.beta, .y = best.alpha});
    rhos.points.push_back({.x = best.beta, .y = best.rho});
    result.data.push_back({.panel = 1,
                           .method = "fg+sg",
                           .dimension = dimension,
                           .learning_rate = best.alpha,
                           .beta = best.beta,
                           .quantity = "rho",
                           .value = best.rho});
  }
  result.figure.legend.push_back({.style = style, .label = fmt::format("D = {}", dimension)});
}

void claim_bests(const std::vector<Bests>& all, Claims& claims) {
  double table_gap = 0;
  bool worse_with_dimension = true;
  bool better_with_beta = true;
  bool exact_at_one = true;
  for (size_t d = 0; d < all.size(); ++d) {
    const Bests& bests = all[d];
    table_gap = std::max({table_gap, std::abs(bests[kTenth].alpha - kAlphasAtTenth.at(d)),
                          std::abs(bests[kTenth].rho - kRhosAtTenth.at(d))});
    const auto no_better = [](auto ours, auto smaller) {
      return ours.alpha <= smaller.alpha && ours.rho >= smaller.rho;
    };
    worse_with_dimension &= d == 0 || std::ranges::equal(bests, all[d - 1], no_better);
    better_with_beta &= std::ranges::is_sorted(bests, std::greater{}, &RateMap::Entry::rho);
    exact_at_one &= bests.back().alpha == 1 && bests.back().rho == 0;
  }
  claims.number("6.1");
  claims.at_most("beta 0.1: best lr and rho from the table", 1e-6, table_gap);
  claims.that("as D grows, lr never rises, rho never falls", worse_with_dimension);
  claims.number("6.2");
  claims.that("the best rho falls as beta rises", better_with_beta);
  claims.that("at beta = 1, an lr of 1 gives rho = 0", exact_at_one);
  claims.near("D = 1000: the best lr starts at the grid's edge", 0.001, 1e-9,
              all.back().front().alpha);
}

}  // namespace

FigureResult figure6(const Simulate& /*simulate*/) {
  const Range grid{.low = 0.001, .high = 1};
  const Axis beta{.label = "β", .range = grid, .logarithmic = true};
  FigureResult result{
      .figure = {.title = "Figure 6. The best settings of FG+SG (oracle), on Figure 5's grid.",
                 .columns = 2,
                 .panels = {{.title = "best learning rate",
                             .x = beta,
                             .y = {.label = "learning rate α",
                                   .range = {.low = 8e-4, .high = 1},
                                   .logarithmic = true}},
                            {.title = "best rate of convergence",
                             .x = beta,
                             .y = {.label = "rate ρ (lower is faster)",
                                   .range = {.low = 0, .high = 1.02}}}}}};
  std::vector<Bests> all;
  for (const int64_t dimension : kDimensions) {
    all.push_back(RateMap(theory::Method::kSyntheticControl, dimension, grid, grid).best_by_beta());
    draw_bests(all.back(), all.size() - 1, result);
  }
  claim_bests(all, result.claims);
  return result;
}

}  // namespace fwdgrad::apps
