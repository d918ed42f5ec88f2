#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "apps/paper_figures/figures.h"
#include "apps/paper_figures/rate_map.h"
#include "fwdgrad/theory/search.h"

namespace fwdgrad::apps {
namespace {

constexpr Style kSyntheticStyle{.mark = Mark::kLine, .group = 4};

/// Where FG+SG beats both its parts, off the grid, and by how much where they tie.
struct Window {
  Range betas;
  double gain_percent = 0;
};

Window window_at(int64_t dimension) {
  const double variance = theory::variance_constant({.dimension = dimension});
  const double tie = 1 / (1 + variance);
  const auto gain = [&](double beta) {
    const theory::Spherical model(
        {.method = theory::Method::kSyntheticControl, .variance = variance, .beta = beta});
    const double gap = model.gap(model.best().value_or(theory::Optimum{}).learning_rate);
    return (gap / std::max(beta, tie)) - 1;
  };
  const auto wins = [&](double beta) { return gain(beta) > 0; };
  return {
      .betas = {.low = detail::boundary(tie, 1e-4, wins), .high = detail::boundary(tie, 0.9, wins)},
      .gain_percent = 100 * gain(tie)};
}

/// Adds the panel and the claims that all dimensions share. Returns the grid's betas at which FG+SG
/// beats both parts.
std::vector<double> compare_parts(int64_t dimension, Range shown, FigureResult& result) {
  const Range grid{.low = 0.001, .high = 1};
  const RateMap both(theory::Method::kSyntheticControl, dimension, grid, grid);
  const RateMap synthetic(theory::Method::kSynthetic, dimension, grid, grid);
  auto& panel = result.figure.panels.emplace_back(
      both.against_beta(fmt::format("FG+SG (oracle), D = {}", dimension), shown));
  both.record(result, result.figure.panels.size(), "fg+sg");
  synthetic.record(result, result.figure.panels.size(), "sg");

  Series alone{.style = kSyntheticStyle};
  double error = 0;
  std::vector<int> beats_sg;
  std::vector<int> beats_fg;
  std::vector<double> winners;
  for (size_t i = 0; i < both.best_by_beta().size(); ++i) {
    const auto ours = both.best_by_beta()[i];
    const double sg = synthetic.best_by_beta()[i].rho;
    alone.points.push_back({.x = ours.beta, .y = sg});
    error = std::max(error, std::abs(sg - (1 - ours.beta)));
    beats_sg.push_back(ours.rho < sg ? 1 : 0);
    beats_fg.push_back(ours.rho < both.plain().rate ? 1 : 0);
    if (ours.rho < std::min(sg, both.plain().rate)) {
      winners.push_back(ours.beta);
    }
  }
  panel.series.push_back(alone);

  const auto at = [&](const char* what) { return fmt::format("D = {}: {}", dimension, what); };
  Claims& claims = result.claims;
  claims.number("5.1");
  claims.at_most(at("SG's best rho from 1 - beta"), 1e-9, error);
  claims.that(
      at("FG+SG beats SG at small beta only"),
      beats_sg.front() > beats_sg.back() && std::ranges::is_sorted(beats_sg, std::greater{}));
  claims.that(at("FG+SG beats FG at large beta only"),
              beats_fg.front() < beats_fg.back() && std::ranges::is_sorted(beats_fg));
  return winners;
}

}  // namespace

FigureResult figure5(const Simulate& /*simulate*/) {
  FigureResult result{
      .figure = {.title = "Figure 5. FG+SG beats both its parts only in a narrow window of β.",
                 .columns = 2,
                 .legend = {{.style = {.mark = Mark::kDashes}, .label = "FG at its best"},
                            {.style = kSyntheticStyle, .label = "SG at its best"}}}};
  const auto low = compare_parts(1, {.low = 0, .high = 1}, result);
  const auto high = compare_parts(100, {.low = 0.9, .high = 1}, result);

  Claims& claims = result.claims;
  claims.number("5.2");
  claims.near("D = 1: grid betas where it beats both", 8, 0, static_cast<double>(low.size()));
  claims.near("D = 1: the first of them", 0.305, 5e-4, low.empty() ? std::nan("") : low.front());
  claims.near("D = 1: the last of them", 0.498, 5e-4, low.empty() ? std::nan("") : low.back());
  claims.near("D = 100: grid betas where it beats both", 0, 0, static_cast<double>(high.size()));
  claims.number("5.3");
  const Window wide = window_at(1);
  claims.near("D = 1: the window opens at", 0.29, 1e-4, wide.betas.low);
  claims.near("D = 1: it closes at 1 / c", 0.5, 1e-6, wide.betas.high);
  claims.near("D = 1: percent gained in 1 - rho", 10.4, 0.05, wide.gain_percent);
  const Window narrow = window_at(100);
  claims.near("D = 100: the window opens at", 0.009756, 1e-6, narrow.betas.low);
  claims.near("D = 100: it closes at 1 / c", 0.00990099, 1e-7, narrow.betas.high);
  claims.near("D = 100: percent gained in 1 - rho", 0.33, 0.005, narrow.gain_percent);
  return result;
}

}  // namespace fwdgrad::apps
