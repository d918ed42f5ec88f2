// The summary of repeated runs.
#pragma once

#include <algorithm>
#include <functional>
#include <vector>

namespace fwdgrad::apps {

/// The median of `measure` over `runs`, of which there must be some.
template <typename Runs, typename Measure>
double median_over(const Runs& runs, const Measure& measure) {
  std::vector<double> values;
  for (const auto& run : runs) {
    values.push_back(static_cast<double>(std::invoke(measure, run)));
  }
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

}  // namespace fwdgrad::apps
