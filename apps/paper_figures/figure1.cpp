#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "apps/paper_figures/descents.h"
#include "apps/paper_figures/figures.h"
#include "fwdgrad/theory/spherical.h"

namespace fwdgrad::apps {
namespace {

constexpr std::array<int64_t, 6> kMultiples = {1, 2, 5, 10, 20, 50};

/// The mean and the standard deviation of one FG run's lg y.
struct Spread {
  double mean;
  double deviation;
};

struct DimensionSweep {
  double learning_rate;
  int64_t steps;
  int64_t repeats;
  int64_t smallest_dimension;
  double backprop;
  /// How many decades FG's arithmetic mean may be from the theory.
  double tolerance;
  std::array<Spread, kMultiples.size()> spreads;
};

// NOLINTBEGIN(modernize-use-designated-initializers): it reads better as a table.
// clang-format off
constexpr std::array<DimensionSweep, 3> kSweeps{{
    {0.1, 100, 100, 1, -9.4525, 2.5,
     {{{-11.12, 2.13}, {-9.86, 1.61}, {-7.37, 1.05}, {-4.31, 0.62}, {0.28, 0.46}, {9.62, 1.24}}}},
    {0.01, 1000, 5, 10, -9.0306, 1.3,
     {{{-8.71, 0.38}, {-8.25, 0.36}, {-6.87, 0.30}, {-4.62, 0.19}, {-0.22, 0.05}, {12.26, 0.54}}}},
    {0.001, 10000, 5, 100, -8.9913, 0.4,
     {{{-8.57, 0.11}, {-8.13, 0.11}, {-6.82, 0.09}, {-4.64, 0.06}, {-0.29, 0.003}, {12.69, 0.18}}}},
}};
// clang-format on
// NOLINTEND(modernize-use-designated-initializers)

double arithmetic_mean(const Descents& descents) {
  const auto& runs = descents.runs(0);
  return std::log10(std::reduce(runs.begin(), runs.end()) / static_cast<double>(runs.size()));
}

std::vector<Descents> at_each_dimension(const Simulate& simulate, const DimensionSweep& sweep,
                                        Method method) {
  std::vector<Descents> all;
  all.reserve(kMultiples.size());
  for (const int64_t multiple : kMultiples) {
    all.emplace_back(simulate, Simulation{.method = method,
                                          .dimension = multiple * sweep.smallest_dimension,
                                          .steps = sweep.steps,
                                          .learning_rates = {sweep.learning_rate},
                                          .repeats = sweep.repeats});
  }
  return all;
}

void draw_dimensions(const std::vector<Descents>& all, size_t group, FigureResult& result) {
  Series runs{.style = {.mark = Mark::kSpecks, .group = group}};
  Series means{.style = {.mark = Mark::kLine, .group = group}};
  Series theory{.style = {.mark = Mark::kDashes, .group = group}};
  for (const auto& descents : all) {
    const auto x = static_cast<double>(descents.simulation().dimension);
    for (const double loss : descents.runs(0)) {
      runs.points.push_back({.x = x, .y = std::log10(loss)});
    }
    means.points.push_back({.x = x, .y = arithmetic_mean(descents)});
    theory.points.push_back({.x = x, .y = descents.theory(0)});
    descents.record(result, result.figure.panels.size());
  }
  auto& series = result.figure.panels.back().series;
  series.insert(series.end(), {runs, means, theory});
}

Panel empty_panel(const DimensionSweep& sweep) {
  const auto low = static_cast<double>(sweep.smallest_dimension);
  Panel panel{.title = fmt::format("α = {}, {} steps", sweep.learning_rate, sweep.steps),
              .x = {.label = "dimension D",
                    .range = {.low = low / 1.2, .high = low * kMultiples.back() * 1.2},
                    .logarithmic = true},
              .y = loss_axis({.low = -18, .high = 15})};
  const double first = std::log10(0.5);
  panel.series.push_back(
      {.style = {.mark = Mark::kLine, .group = 3},
       .points = {{.x = panel.x.range.low, .y = first}, {.x = panel.x.range.high, .y = first}}});
  return panel;
}

void check_sweep(const Simulate& simulate, const DimensionSweep& sweep, FigureResult& result) {
  const auto bp = at_each_dimension(simulate, sweep, Method::kBackprop);
  const auto fg = at_each_dimension(simulate, sweep, Method::kForwardGradient);
  result.figure.panels.push_back(empty_panel(sweep));
  draw_dimensions(bp, 0, result);
  draw_dimensions(fg, 2, result);

  double furthest_bp = sweep.backprop;
  double mean_gap = 0;
  double share_of_allowance = 0;
  for (size_t i = 0; i < kMultiples.size(); ++i) {
    if (std::abs(bp[i].mean(0) - sweep.backprop) >= std::abs(furthest_bp - sweep.backprop)) {
      furthest_bp = bp[i].mean(0);
    }
    mean_gap = std::max(mean_gap, std::abs(arithmetic_mean(fg[i]) - fg[i].theory(0)));
    const auto [mean, deviation] = sweep.spreads.at(i);
    const double allowance = 0.03 + (4 * deviation / std::sqrt(sweep.repeats));
    share_of_allowance = std::max(share_of_allowance, std::abs(fg[i].mean(0) - mean) / allowance);
  }

  const auto at = [&](const char* what) {
    return fmt::format("lr {}: {}", sweep.learning_rate, what);
  };
  Claims& claims = result.claims;
  claims.number("1.1");
  claims.near(at("BP's lg y at every D"), sweep.backprop, 1e-4, furthest_bp);
  claims.number("1.2");
  claims.at_most(at("decades from FG's mean to E[y]"), sweep.tolerance, mean_gap);
  claims.at_most(at("gap in mean lg y, over 0.03 + 4 s.e."), 1, share_of_allowance);
  claims.number("1.3");
  claims.that(at("E[y] rises with D"),
              std::ranges::is_sorted(fg, {}, [](const Descents& each) { return each.theory(0); }));
  const double break_even =
      theory::variance_constant({.dimension = std::llround(2 / sweep.learning_rate) - 2});
  claims.near(at("rho at D = 2 / lr - 2"), 1, 1e-12,
              theory::Spherical({.variance = break_even}).rate(sweep.learning_rate));
  claims.at_least(at("lg of FG's mean at the largest D"), 9, arithmetic_mean(fg.back()));
}

}  // namespace

FigureResult figure1(const Simulate& simulate) {
  FigureResult result{
      .figure = {
          .title = "Figure 1. Backprop ignores the dimension; forward gradients do not.",
          .columns = 3,
          .legend = {{.style = {.mark = Mark::kLine, .group = 0}, .label = "BP"},
                     {.style = {.mark = Mark::kLine, .group = 2}, .label = "FG, mean of runs"},
                     {.style = {.mark = Mark::kSpecks, .group = 2}, .label = "an FG run"},
                     {.style = {.mark = Mark::kDashes, .group = 2}, .label = "exact theory"},
                     {.style = {.mark = Mark::kLine, .group = 3}, .label = "first loss"}}}};
  for (const auto& sweep : kSweeps) {
    check_sweep(simulate, sweep, result);
  }
  return result;
}

}  // namespace fwdgrad::apps
