#include "apps/mnist_compare/experiments/rate_search.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

namespace fwdgrad::apps {
namespace {

constexpr double kWidestGap = 2.5;

using RateTrials = std::map<double, std::optional<Scores>>;

/// The higher rate wins a tie: rates too small to move the weights all score alike.
RateTrials::const_iterator best_trial(const RateTrials& trials) {
  auto best = trials.begin();
  const auto merit = [](const std::optional<Scores>& scores) {
    return scores ? std::pair(scores->accuracy, -scores->loss) : std::pair(-1.0, 0.0);
  };
  for (auto each = trials.begin(); each != trials.end(); ++each) {
    if (each->second && merit(each->second) >= merit(best->second)) {
      best = each;
    }
  }
  return best;
}

/// Returns the rate to try next, if any.
std::optional<double> next_rate(const RateTrials& trials, std::span<const double> start) {
  const auto best = best_trial(trials);
  const double rate = best->first;
  if (!best->second) {
    return rate / 10;
  }
  // Strides lengthen once the start has turned out to be far off.
  const auto [lowest, highest] = std::ranges::minmax(start);
  const double stride = rate > 10 * highest || rate < lowest / 10 ? 5 : 2;
  if (std::next(best) == trials.end()) {
    return rate * stride;
  }
  if (best == trials.begin()) {
    return rate / stride;
  }
  const double up = std::next(best)->first / rate;
  const double down = rate / std::prev(best)->first;
  if (std::max(up, down) <= kWidestGap * 1.001) {
    return std::nullopt;
  }
  return up >= down ? rate * std::sqrt(up) : rate / std::sqrt(down);
}

}  // namespace

BestRate search_rate(std::span<const double> start,
                     const std::function<std::optional<Scores>(double)>& trial) {
  RateTrials trials;
  for (const double rate : start) {
    trials[rate] = trial(rate);
  }
  while (trials.size() < start.size() + kMaxExtraTrials) {
    const auto next = next_rate(trials, start);
    if (!next || !std::isnormal(*next)) {
      break;
    }
    // Two digits make a rate that can be typed.
    const double rate = std::strtod(fmt::format("{:.2g}", *next).c_str(), nullptr);
    trials[rate] = trial(rate);
  }
  const auto best = best_trial(trials);
  return {.rate = best->first,
          .bracketed = best != trials.begin() && std::next(best) != trials.end()};
}

}  // namespace fwdgrad::apps
