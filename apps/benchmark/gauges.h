// Time and memory, as the benchmarks measure them.
#pragma once

#include <malloc.h>
#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <fstream>
#include <functional>
#include <vector>

namespace fwdgrad::apps {

/// The median of `calls` calls, after one that warms up.
inline double median_milliseconds(const std::function<void()>& action, int64_t calls) {
  action();
  std::vector<double> times(calls);
  for (double& time : times) {
    const auto start = std::chrono::steady_clock::now();
    action();
    time =
        std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
  }
  std::ranges::sort(times);
  return times[calls / 2];
}

/// Leaves out of the peak whatever was needed only to set up: see proc(5).
inline void forget_peak_memory() {
  malloc_trim(0);
  std::ofstream("/proc/self/clear_refs") << '5';
}

/// Of the whole process.
inline double peak_memory_mib() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return static_cast<double>(usage.ru_maxrss) / 1024;
}

}  // namespace fwdgrad::apps
