#include "apps/mnist_compare/experiments/diagnosis_figure.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <iterator>

#include "apps/mnist_compare/experiments/extent.h"

namespace fwdgrad::apps {
namespace {

struct Statistic {
  const char* label;
  double DiagnosisPoint::* value;
  double DiagnosisPoint::* error;
  /// The least that its axis covers.
  Range range;
};

constexpr auto kStatistics = std::to_array<Statistic>({
    {.label = "variance / |g|²",
     .value = &DiagnosisPoint::variance,
     .error = &DiagnosisPoint::variance_error,
     .range = {.low = 1, .high = 10}},
    {.label = "|bias|² / |g|²",
     .value = &DiagnosisPoint::squared_bias,
     .error = &DiagnosisPoint::squared_bias_error,
     .range = {.low = -0.01, .high = 0.01}},
    {.label = "cosine with g",
     .value = &DiagnosisPoint::cosine,
     .error = &DiagnosisPoint::cosine_error,
     .range = {.low = 0, .high = 0.01}},
});

/// Below this, a variance is only rounding.
constexpr double kLeastVariance = 1e-9;

void add_variances(const Outcome& outcome, size_t group, Panel& panel) {
  Series measured{.style = {.mark = Mark::kDots, .group = group}};
  Series predicted{.style = {.mark = Mark::kDashes, .group = group}};
  const auto add = [&](Series& series, int64_t step, double variance) {
    const bool shown = variance > kLeastVariance;
    series.points.push_back({.x = static_cast<double>(step), .y = shown ? variance : std::nan("")});
    if (shown) {
      panel.y.range = {.low = std::min(panel.y.range.low, variance / 2),
                       .high = std::max(panel.y.range.high, variance * 2)};
    }
  };
  for (const auto& point : outcome.diagnoses) {
    add(measured, point.step, point.variance);
    add(predicted, point.step, point.predicted_variance);
  }
  panel.series.insert(panel.series.end(), {predicted, measured});
}

void add_with_errors(const Outcome& outcome, size_t group, const Statistic& statistic,
                     Panel& panel) {
  Series band{.style = {.mark = Mark::kBand, .group = group}};
  Series line{.style = {.mark = Mark::kLineAndDots, .group = group}};
  for (const auto& point : outcome.diagnoses) {
    const auto step = static_cast<double>(point.step);
    const double value = point.*statistic.value;
    const double margin = 2 * point.*statistic.error;
    band.points.push_back({.x = step, .y = value - margin, .y_end = value + margin});
    line.points.push_back({.x = step, .y = value});
    panel.y.range = {.low = std::min(panel.y.range.low, 1.05 * (value - margin)),
                     .high = std::max(panel.y.range.high, 1.05 * (value + margin))};
  }
  panel.series.insert(panel.series.end(), {band, line});
}

Panel diagnosis_panel(std::span<const Cell> cells, const Extent& extent, int64_t width, double rate,
                      const Statistic& statistic) {
  const bool variances = statistic.value == &DiagnosisPoint::variance;
  Panel panel{.title = fmt::format("{}, {}", width_title(width), rate_title(rate)),
              .x = extent.step_axis(),
              .y = {.label = statistic.label, .range = statistic.range, .logarithmic = variances}};
  for (const auto& cell : cells) {
    if (cell.run.width != width || extent.rate_of(cell) != rate) {
      continue;
    }
    for (const auto* outcome : cell.outcomes) {
      if (variances) {
        add_variances(*outcome, cell.series, panel);
      } else {
        add_with_errors(*outcome, cell.series, statistic, panel);
      }
    }
  }
  return panel;
}

}  // namespace

Figure diagnosis_figure(std::span<const Cell> cells, bool tuned) {
  std::vector<Cell> estimated;
  std::ranges::copy_if(cells, std::back_inserter(estimated),
                       [](const Cell& cell) { return cell.run.method != Method::kBackprop; });
  const Extent extent(estimated, tuned);
  Figure figure{.title =
                    "Estimates against the batch's gradient g, by backprop. Each line is a run, "
                    "and bands are two standard errors.",
                .columns = kStatistics.size(),
                .legend = extent.legend(Mark::kLineAndDots)};
  for (const auto width : extent.widths) {
    for (const double rate : extent.rates) {
      for (const auto& statistic : kStatistics) {
        figure.panels.push_back(diagnosis_panel(estimated, extent, width, rate, statistic));
      }
    }
  }
  figure.legend.push_back({.style = {.mark = Mark::kDashes}, .label = "predicted variance"});
  return figure;
}

}  // namespace fwdgrad::apps
