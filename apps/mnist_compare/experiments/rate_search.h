// Finds a method's best learning rate in a few trials.
#pragma once

#include <functional>
#include <optional>
#include <span>

namespace fwdgrad::apps {

/// The most rates that a search tries beyond those it starts from.
inline constexpr size_t kMaxExtraTrials = 12;

/// How a trial did on data that it was not trained on. The loss only breaks ties.
struct Scores {
  double loss = 0;
  double accuracy = 0;
};

struct BestRate {
  /// The lowest rate tried, if all diverged.
  double rate = 0;
  /// Whether a higher and a lower rate both did worse. If not, the search ran out of trials.
  bool bracketed = false;
};

/// Calls `trial`, which returns nothing for a run that diverged, on each of `start`. Then tries
/// rates beyond the best while that is at an edge, and beside it until both its neighbours are
/// within a factor of 2.5. The same answers give the same trials, so a search can be replayed.
BestRate search_rate(std::span<const double> start,
                     const std::function<std::optional<Scores>(double)>& trial);

}  // namespace fwdgrad::apps
