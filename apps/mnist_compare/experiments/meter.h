// Measures the time and the memory that a run's steps take.
#pragma once

#include <chrono>
#include <ctime>
#include <optional>

#include "apps/mnist_compare/experiments/outcome.h"

namespace fwdgrad::apps {

/// Counts only from `start` to `stop`, so that evaluation and checkpoints can be left out. It reads
/// the whole process's memory, so only one may be running.
class Meter {
 public:
  /// Memory that the process has by now, such as the data, does not count.
  Meter();

  /// Each does nothing if it was the last to be called.
  void start();
  /// Adds to the outcome's times, and raises `outcome.peak_mib` if the system can tell it.
  void stop(Outcome& outcome);

 private:
  std::optional<std::chrono::steady_clock::time_point> started_;
  std::clock_t started_cpu_ = 0;
  double baseline_mib_;
  bool peak_was_reset_ = false;
};

}  // namespace fwdgrad::apps
