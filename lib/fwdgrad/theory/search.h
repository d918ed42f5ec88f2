// Searches in one variable.
#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <vector>

namespace fwdgrad::detail {

/// `count` values from `low` to `high`, both included, evenly spaced in their logarithm.
inline std::vector<double> geometric_grid(double low, double high, int count) {
  std::vector<double> values(count);
  for (int i = 0; i < count; ++i) {
    values[i] = low * std::pow(high / low, static_cast<double>(i) / (count - 1));
  }
  values.back() = high;
  return values;
}

/// Given that `holds` is true at `inside` and false at `outside`, returns the last value on the way
/// between them at which it is true. Neither end is evaluated.
template <typename Number, typename Predicate>
Number boundary(Number inside, Number outside, const Predicate& holds) {
  while (true) {
    const Number middle = std::midpoint(inside, outside);
    if (middle == inside || middle == outside) {
      return inside;
    }
    (holds(middle) ? inside : outside) = middle;
  }
}

/// Returns where `function` is largest between 0 and `limit`: the best point of a grid that spans
/// twelve decades, refined by golden sections.
template <typename Function>
double argmax_below(double limit, const Function& function) {
  const auto grid = geometric_grid(1e-12 * limit, limit, 241);
  std::vector<double> values(grid.size());
  std::ranges::transform(grid, values.begin(), function);
  const auto best = std::ranges::max_element(values) - values.begin();

  double low = best == 0 ? 0 : grid[best - 1];
  double high = grid[std::min(best + 1, std::ssize(grid) - 1)];
  while (high - low > 1e-13 * high) {
    const double inset = (high - low) / std::numbers::phi;
    if (function(high - inset) < function(low + inset)) {
      low = high - inset;
    } else {
      high = low + inset;
    }
  }
  return std::midpoint(low, high);
}

}  // namespace fwdgrad::detail
