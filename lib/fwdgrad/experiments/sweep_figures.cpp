#include "fwdgrad/experiments/sweep_figures.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

namespace fwdgrad::detail {
namespace {

/// What the cells cover.
struct Extent {
  std::set<int64_t> widths;
  std::set<double> rates;
  std::map<size_t, std::string> series;
  int64_t steps = 0;

  explicit Extent(std::span<const Cell> cells) {
    for (const auto& cell : cells) {
      widths.insert(cell.run.width);
      rates.insert(cell.run.learning_rate);
      series[cell.series] = cell.run.series_label();
      for (const auto* outcome : cell.outcomes) {
        steps = std::max(steps, outcome->steps);
      }
    }
  }

  /// Spreads the series evenly over (0, 1).
  [[nodiscard]] double lane(size_t number) const {
    const auto index = std::distance(series.begin(), series.find(number));
    return (static_cast<double>(index) + 0.5) / static_cast<double>(series.size());
  }

  [[nodiscard]] std::vector<LegendEntry> legend(Mark mark) const {
    std::vector<LegendEntry> entries;
    entries.reserve(series.size());
    for (const auto& [number, label] : series) {
      entries.push_back({.style = {.mark = mark, .group = number}, .label = label});
    }
    return entries;
  }
};

/// A row of Figure 2: a quantity shown from 0 to `top`, and a band beside it for diverged runs.
struct Quantity {
  double Outcome::* field;
  const char* label;
  double top;
  int intervals;
  Range band;
};

constexpr Quantity kLoss{.field = &Outcome::train_loss,
                         .label = "final training loss",
                         .top = 3,
                         .intervals = 3,
                         .band = {.low = 3.15, .high = 3.9}};
constexpr Quantity kAccuracy{.field = &Outcome::test_accuracy,
                             .label = "test accuracy",
                             .top = 1,
                             .intervals = 5,
                             .band = {.low = -0.3, .high = -0.05}};

Axis width_axis(const Extent& extent) {
  Axis axis{.label = "hidden width",
            .range = {.low = static_cast<double>(*extent.widths.begin()) / 1.35,
                      .high = static_cast<double>(*extent.widths.rbegin()) * 1.35},
            .logarithmic = true};
  for (const auto width : extent.widths) {
    axis.ticks.push_back({.position = static_cast<double>(width), .label = fmt::to_string(width)});
  }
  return axis;
}

Axis quantity_axis(const Quantity& quantity) {
  const auto [low, high] = quantity.band;
  Axis axis{.label = quantity.label,
            .range = {.low = std::min(0.0, low), .high = std::max(quantity.top, high)},
            .ticks = {{.position = (low + high) / 2, .label = "diverged"}}};
  for (int i = 0; i <= quantity.intervals; ++i) {
    const double position = quantity.top * i / quantity.intervals;
    axis.ticks.push_back({.position = position, .label = fmt::format("{:g}", position)});
  }
  return axis;
}

Panel width_panel(std::span<const Cell> cells, const Extent& extent, const Quantity& quantity,
                  double rate) {
  Panel panel{.title = fmt::format("learning rate {}", rate),
              .x = width_axis(extent),
              .y = quantity_axis(quantity),
              .band = quantity.band};
  const double span = panel.x.range.high / panel.x.range.low;
  for (const auto& [group, label] : extent.series) {
    Series means{.style = {.mark = Mark::kLine, .group = group}};
    Series runs{.style = {.mark = Mark::kDots, .group = group}};
    Series off_scale{.style = {.mark = Mark::kTriangles, .group = group}};
    Series diverged{.style = {.mark = Mark::kCrosses, .group = group}};
    const double lane = extent.lane(group);
    for (const auto& cell : cells) {
      if (cell.series != group || cell.run.learning_rate != rate) {
        continue;
      }
      // Series stand a little apart, since good ones would hide each other.
      const auto width = static_cast<double>(cell.run.width);
      const double x = width * std::pow(span, 0.05 * (lane - 0.5));
      means.points.push_back({.x = x, .y = cell.mean(quantity.field)});
      for (const auto* outcome : cell.outcomes) {
        const double value = outcome->*quantity.field;
        if (outcome->diverged) {
          const double place = (static_cast<double>(outcome->run.repeat) + 0.5) /
                               static_cast<double>(cell.outcomes.size());
          diverged.points.push_back({.x = width * std::pow(span, 0.09 * (place - 0.5)),
                                     .y = std::lerp(quantity.band.low, quantity.band.high, lane)});
        } else {
          auto& marks = value > quantity.top ? off_scale : runs;
          marks.points.push_back({.x = x, .y = std::min(value, quantity.top)});
        }
      }
    }
    for (auto& point : means.points) {
      point.y = std::min(point.y, quantity.top);
    }
    panel.series.insert(panel.series.end(), {means, runs, off_scale, diverged});
  }
  return panel;
}

Axis step_axis(int64_t steps) {
  Axis axis{.label = "step", .range = {.low = 0, .high = static_cast<double>(steps)}};
  for (const int64_t step : {int64_t{0}, steps / 3, 2 * steps / 3, steps}) {
    axis.ticks.push_back({.position = static_cast<double>(step), .label = fmt::to_string(step)});
  }
  return axis;
}

/// The loss axis of the learning curves.
constexpr Range kCurveLosses{.low = 0.05, .high = 2 * kDivergedLoss};

void add_curve(const Outcome& outcome, size_t group, Panel& panel) {
  Series curve{.style = {.mark = Mark::kLine, .group = group}};
  for (const auto point : outcome.curve) {
    curve.points.push_back({.x = static_cast<double>(point.step), .y = point.batch_loss});
    if (point.batch_loss > 0) {
      panel.y.range.low = std::min(panel.y.range.low, point.batch_loss);
    }
  }
  if (outcome.diverged) {
    const Point end{.x = static_cast<double>(outcome.steps), .y = kDivergedLoss};
    curve.points.back() = end;
    panel.series.push_back({.style = {.mark = Mark::kCrosses, .group = group}, .points = {end}});
  }
  if (curve.points.size() == 1) {
    curve.style.mark = Mark::kDots;
  }
  panel.series.push_back(curve);
}

}  // namespace

Figure width_figure(std::span<const Cell> cells) {
  const Extent extent(cells);
  Figure figure{.title = "Results against width. Each mark is a run, and lines join the means.",
                .columns = extent.rates.size(),
                .legend = extent.legend(Mark::kLineAndDots)};
  for (const auto& quantity : {kLoss, kAccuracy}) {
    for (const double rate : extent.rates) {
      figure.panels.push_back(width_panel(cells, extent, quantity, rate));
    }
  }
  figure.legend.push_back({.style = {.mark = Mark::kCrosses}, .label = "diverged run"});
  figure.legend.push_back({.style = {.mark = Mark::kTriangles}, .label = "loss above 3"});
  return figure;
}

Figure curves_figure(std::span<const Cell> cells) {
  const Extent extent(cells);
  Figure figure{.title = "Learning curves. Each line is a run.",
                .columns = extent.rates.size(),
                .legend = extent.legend(Mark::kLine)};
  for (const auto width : extent.widths) {
    for (const double rate : extent.rates) {
      Panel panel{.title = fmt::format("width {}, learning rate {}", width, rate),
                  .x = step_axis(extent.steps),
                  .y = {.label = "batch loss", .range = kCurveLosses, .logarithmic = true}};
      for (const auto& cell : cells) {
        if (cell.run.width == width && cell.run.learning_rate == rate) {
          for (const auto* outcome : cell.outcomes) {
            add_curve(*outcome, cell.series, panel);
          }
        }
      }
      figure.panels.push_back(std::move(panel));
    }
  }
  figure.legend.push_back({.style = {.mark = Mark::kCrosses}, .label = "diverged here"});
  return figure;
}

}  // namespace fwdgrad::detail
