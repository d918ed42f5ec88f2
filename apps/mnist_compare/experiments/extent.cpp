#include "apps/mnist_compare/experiments/extent.h"

#include <fmt/format.h>

#include <algorithm>

namespace fwdgrad::apps {

Extent::Extent(std::span<const Cell> cells, bool rates_tuned) : tuned(rates_tuned) {
  for (const auto& cell : cells) {
    widths.insert(cell.run.width);
    rates.insert(rate_of(cell));
    series[cell.series] = cell.label();
    for (const auto* outcome : cell.outcomes) {
      steps = std::max(steps, outcome->steps);
    }
  }
}

double Extent::lane(size_t number) const {
  const auto index = std::distance(series.begin(), series.find(number));
  return (static_cast<double>(index) + 0.5) / static_cast<double>(series.size());
}

std::vector<LegendEntry> Extent::legend(Mark mark) const {
  std::vector<LegendEntry> entries;
  entries.reserve(series.size());
  for (const auto& [number, label] : series) {
    entries.push_back({.style = {.mark = mark, .group = number}, .label = label});
  }
  return entries;
}

Axis Extent::step_axis() const {
  Axis axis{.label = "step", .range = {.low = 0, .high = static_cast<double>(steps)}};
  for (const int64_t step : {int64_t{0}, steps / 3, 2 * steps / 3, steps}) {
    axis.ticks.push_back({.position = static_cast<double>(step), .label = fmt::to_string(step)});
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

std::string width_title(int64_t width) {
  return width > 0 ? fmt::format("width {}", width) : "model from a file";
}

std::string rate_title(double rate) {
  return rate > 0 ? fmt::format("learning rate {}", rate) : "tuned rates";
}

}  // namespace fwdgrad::apps
