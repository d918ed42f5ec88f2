#include "apps/mnist_compare/experiments/tuning_figures.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "apps/mnist_compare/experiments/extent.h"

namespace fwdgrad::apps {
namespace {

/// What an accuracy took to reach.
using Effort = double (*)(const Run&, const AccuracyPoint&);

double steps_taken(const Run& /*run*/, const AccuracyPoint& point) {
  return static_cast<double>(point.step);
}

/// No less than a file can hold, for a logarithmic axis.
double seconds_taken(const Run& /*run*/, const AccuracyPoint& point) {
  return std::max(point.seconds, 1e-4);
}

double passes_taken(const Run& run, const AccuracyPoint& point) {
  return static_cast<double>(point.step * passes_per_step(traits(run.method), run.population));
}

/// Adds the mean and the range of the repeats that did not diverge.
void add_accuracies(const Cell& cell, Effort effort, Panel& panel) {
  std::map<int64_t, std::vector<AccuracyPoint>> by_step;
  for (const auto* outcome : cell.outcomes) {
    for (const auto& point : outcome->accuracies) {
      if (!outcome->diverged) {
        by_step[point.step].push_back(point);
      }
    }
  }
  Series band{.style = {.mark = Mark::kBand, .group = cell.series}};
  Series line{
      .style = {.mark = by_step.size() == 1 ? Mark::kDots : Mark::kLine, .group = cell.series}};
  for (const auto& [step, points] : by_step) {
    Point mean;
    for (const auto& point : points) {
      mean.x += effort(cell.run, point) / static_cast<double>(points.size());
      mean.y += point.accuracy / static_cast<double>(points.size());
    }
    const auto [worst, best] = std::ranges::minmax(points, {}, &AccuracyPoint::accuracy);
    band.points.push_back({.x = mean.x, .y = worst.accuracy, .y_end = best.accuracy});
    line.points.push_back(mean);
  }
  panel.series.insert(panel.series.end(), {band, line});
}

/// A range for a logarithmic x axis, a little wider than the points.
Range range_across(const Panel& panel) {
  Range range{.low = std::numeric_limits<double>::infinity(), .high = 0};
  for (const auto& series : panel.series) {
    for (const auto& point : series.points) {
      range = {.low = std::min(range.low, point.x / 1.3),
               .high = std::max(range.high, point.x * 1.3)};
    }
  }
  return range.high > 0 ? range : Range{.low = 1, .high = 10};
}

/// From the tenth below the lowest point, up to 1.
Range range_of_accuracies(const Panel& panel) {
  double lowest = 0.9;
  for (const auto& series : panel.series) {
    for (const auto& point : series.points) {
      lowest = std::min(lowest, point.y);
    }
  }
  return {.low = std::floor(10 * lowest) / 10, .high = 1};
}

Panel accuracy_panel(std::span<const Cell> cells, int64_t width, const Axis& x, Effort effort) {
  Panel panel{.title = width_title(width), .x = x, .y = {.label = "test accuracy"}};
  for (const auto& cell : cells) {
    if (cell.run.width == width) {
      add_accuracies(cell, effort, panel);
    }
  }
  panel.y.range = range_of_accuracies(panel);
  if (x.logarithmic) {
    panel.x.range = range_across(panel);
  }
  return panel;
}

/// A trial's test set is the validation set.
constexpr Quantity kValidation = accuracy_called("validation accuracy");

Panel search_panel(std::span<const Cell> trials, const Extent& extent, int64_t width) {
  Panel panel{.title = width_title(width),
              .x = {.label = "learning rate", .logarithmic = true},
              .y = quantity_axis(kValidation),
              .band = kValidation.band};
  for (const auto& [group, label] : extent.series) {
    Series scores{.style = {.mark = Mark::kLineAndDots, .group = group}};
    Series diverged{.style = {.mark = Mark::kCrosses, .group = group}};
    for (const auto& trial : trials) {
      if (trial.series != group || trial.run.width != width) {
        continue;
      }
      const double rate = trial.run.learning_rate;
      scores.points.push_back({.x = rate, .y = trial.mean(&Outcome::test_accuracy)});
      if (trial.diverged() > 0) {
        diverged.points.push_back(
            {.x = rate,
             .y = std::lerp(kValidation.band.low, kValidation.band.high, extent.lane(group))});
      }
    }
    panel.series.insert(panel.series.end(), {scores, diverged});
  }
  panel.x.range = range_across(panel);
  return panel;
}

}  // namespace

Figure accuracy_figure(std::span<const Cell> cells) {
  const Extent extent(cells, /*rates_tuned=*/true);
  Figure figure{.title =
                    "Each method at its own best rate: the mean and the range of the repeats "
                    "that did not diverge.",
                .columns = 3,
                .legend = extent.legend(Mark::kLine)};
  const Axis seconds{.label = "seconds of training", .logarithmic = true};
  const Axis passes{.label = "forward passes (a backward pass counts as 2)", .logarithmic = true};
  for (const auto width : extent.widths) {
    figure.panels.push_back(accuracy_panel(cells, width, extent.step_axis(), steps_taken));
    figure.panels.push_back(accuracy_panel(cells, width, seconds, seconds_taken));
    figure.panels.push_back(accuracy_panel(cells, width, passes, passes_taken));
  }
  return figure;
}

Figure search_figure(std::span<const Cell> trials) {
  const Extent extent(trials, /*rates_tuned=*/true);
  Figure figure{.title = "The search for each method's best rate. Each mark is a trial.",
                .columns = std::min<size_t>(extent.widths.size(), 3),
                .legend = extent.legend(Mark::kLineAndDots)};
  for (const auto width : extent.widths) {
    figure.panels.push_back(search_panel(trials, extent, width));
  }
  figure.legend.push_back({.style = {.mark = Mark::kCrosses}, .label = "diverged trial"});
  return figure;
}

}  // namespace fwdgrad::apps
