#include "apps/mnist_compare/experiments/meter.h"

#include <malloc.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <string>
#include <string_view>

namespace fwdgrad::apps {
namespace {

/// A line of /proc/self/status: see proc(5).
double status_mib(std::string_view key) {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(key)) {
      return std::stod(line.substr(key.size())) / 1024;
    }
  }
  return std::nan("");
}

/// Freed memory that malloc keeps would hide the next run's needs, or be counted as part of them.
void release_freed_memory() { malloc_trim(0); }

}  // namespace

Meter::Meter() {
  release_freed_memory();
  baseline_mib_ = status_mib("RssAnon:");
}

void Meter::start() {
  if (!started_) {
    release_freed_memory();
    peak_was_reset_ = !(std::ofstream("/proc/self/clear_refs") << '5' << std::flush).fail();
    started_ = std::chrono::steady_clock::now();
    started_cpu_ = std::clock();
  }
}

void Meter::stop(Outcome& outcome) {
  if (!started_) {
    return;
  }
  outcome.train_seconds +=
      std::chrono::duration<double>(std::chrono::steady_clock::now() - *started_).count();
  outcome.cpu_seconds += static_cast<double>(std::clock() - started_cpu_) / CLOCKS_PER_SEC;
  started_.reset();
  if (peak_was_reset_) {
    // The high-water mark includes LibTorch's code, which is paged in as it is first used.
    const double peak = status_mib("VmHWM:") - status_mib("RssFile:") - baseline_mib_;
    outcome.peak_mib = std::fmax(outcome.peak_mib, std::max(peak, 0.0));
  }
}

}  // namespace fwdgrad::apps
