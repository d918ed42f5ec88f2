#include "apps/mnist_compare/experiments/sweep_figures.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "apps/mnist_compare/experiments/extent.h"

namespace fwdgrad::apps {
namespace {

constexpr Quantity kLoss{.field = &Outcome::train_loss,
                         .label = "final training loss",
                         .top = 3,
                         .intervals = 3,
                         .band = {.low = 3.15, .high = 3.9}};
constexpr Quantity kAccuracy = accuracy_called("test accuracy");

/// The share of the width axis over which the runs of one width are spread.
constexpr double kSpread = 0.09;

/// The axis is logarithmic, with a tick for each width. A model from a file has none, and stands
/// at 1.
Axis width_axis(const Extent& extent) {
  Axis axis{.label = extent.widths.contains(0) ? "" : "hidden width", .logarithmic = true};
  auto& ticks = axis.ticks;
  for (const auto width : extent.widths) {
    ticks.push_back({.position = static_cast<double>(std::max<int64_t>(width, 1)),
                     .label = width > 0 ? fmt::to_string(width) : width_title(width)});
  }
  const auto fit_range = [&] {
    axis.range = {.low = ticks.front().position / 1.35, .high = ticks.back().position * 1.35};
  };
  fit_range();
  // Widths such as 8 and 9 would run together beside 1000.
  const auto too_close = [&](const Tick& a, const Tick& b) {
    return b.position / a.position < std::pow(axis.range.high / axis.range.low, kSpread);
  };
  if (std::ranges::adjacent_find(ticks, too_close) != ticks.end()) {
    axis.label += ", not to scale";
    for (size_t i = 0; i < ticks.size(); ++i) {
      ticks[i].position = std::pow(1.35, 2 * static_cast<double>(i));
    }
    fit_range();
  }
  return axis;
}

Panel width_panel(std::span<const Cell> cells, const Extent& extent, const Quantity& quantity,
                  double rate) {
  Panel panel{.title = rate_title(rate),
              .x = width_axis(extent),
              .y = quantity_axis(quantity),
              .band = quantity.band};
  // With many widths, each has less than the usual share of the axis.
  const double crowding = std::max(1.0, static_cast<double>(extent.widths.size()) / 8);
  const double span = std::pow(panel.x.range.high / panel.x.range.low, 1 / crowding);
  for (const auto& [group, label] : extent.series) {
    Series means{.style = {.mark = Mark::kLine, .group = group}};
    Series runs{.style = {.mark = Mark::kDots, .group = group}};
    Series off_scale{.style = {.mark = Mark::kTriangles, .group = group}};
    Series diverged{.style = {.mark = Mark::kCrosses, .group = group}};
    const double lane = extent.lane(group);
    for (const auto& cell : cells) {
      if (cell.series != group || extent.rate_of(cell) != rate) {
        continue;
      }
      // Series stand a little apart, since good ones would hide each other.
      const auto tick = std::distance(extent.widths.begin(), extent.widths.find(cell.run.width));
      const double width = panel.x.ticks.at(tick).position;
      const double x = width * std::pow(span, 0.05 * (lane - 0.5));
      means.points.push_back({.x = x, .y = cell.mean(quantity.field)});
      for (const auto* outcome : cell.outcomes) {
        const double value = outcome->*quantity.field;
        if (outcome->diverged) {
          const double place = (static_cast<double>(outcome->run.repeat) + 0.5) /
                               static_cast<double>(cell.outcomes.size());
          diverged.points.push_back({.x = width * std::pow(span, kSpread * (place - 0.5)),
                                     .y = std::lerp(quantity.band.low, quantity.band.high, lane)});
        } else {
          auto& marks = value > quantity.top ? off_scale : runs;
          marks.points.push_back({.x = x, .y = std::min(value, quantity.top)});
        }
      }
    }
    // Tuned cells come in the order of their rates, which is not that of their widths.
    std::ranges::sort(means.points, {}, &Point::x);
    for (auto& point : means.points) {
      point.y = std::min(point.y, quantity.top);
    }
    panel.series.insert(panel.series.end(), {means, runs, off_scale, diverged});
  }
  return panel;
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
  if (outcome.diverged && !curve.points.empty()) {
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

Figure width_figure(std::span<const Cell> cells, bool tuned) {
  const Extent extent(cells, tuned);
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

Figure curves_figure(std::span<const Cell> cells, bool tuned) {
  const Extent extent(cells, tuned);
  Figure figure{.title = "Learning curves. Each line is a run.",
                .columns = extent.rates.size(),
                .legend = extent.legend(Mark::kLine)};
  for (const auto width : extent.widths) {
    for (const double rate : extent.rates) {
      Panel panel{.title = fmt::format("{}, {}", width_title(width), rate_title(rate)),
                  .x = extent.step_axis(),
                  .y = {.label = "batch loss", .range = kCurveLosses, .logarithmic = true}};
      for (const auto& cell : cells) {
        if (cell.run.width == width && extent.rate_of(cell) == rate) {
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

}  // namespace fwdgrad::apps
