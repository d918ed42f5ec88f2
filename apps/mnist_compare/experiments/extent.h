// What a sweep's figures have in common.
#pragma once

#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "apps/mnist_compare/experiments/cells.h"
#include "apps/support/report/figure.h"

namespace fwdgrad::apps {

/// What the cells cover.
struct Extent {
  /// If so, each series has its own rate, and they all count as the rate 0.
  bool tuned;
  std::set<int64_t> widths;
  std::set<double> rates;
  std::map<size_t, std::string> series;
  int64_t steps = 0;

  Extent(std::span<const Cell> cells, bool rates_tuned);

  [[nodiscard]] double rate_of(const Cell& cell) const {
    return tuned ? 0 : cell.run.learning_rate;
  }

  /// Spreads the series evenly over (0, 1).
  [[nodiscard]] double lane(size_t number) const;

  [[nodiscard]] std::vector<LegendEntry> legend(Mark mark) const;
  [[nodiscard]] Axis step_axis() const;
};

/// A quantity shown from 0 to `top`, and a band beside it for diverged runs.
struct Quantity {
  double Outcome::* field;
  const char* label;
  double top;
  int intervals;
  Range band;
};

constexpr Quantity accuracy_called(const char* label) {
  return {.field = &Outcome::test_accuracy,
          .label = label,
          .top = 1,
          .intervals = 5,
          .band = {.low = -0.3, .high = -0.05}};
}

Axis quantity_axis(const Quantity& quantity);

std::string width_title(int64_t width);
std::string rate_title(double rate);

}  // namespace fwdgrad::apps
