// Argument checks for the code that has no LibTorch, and so no TORCH_CHECK.
#pragma once

#include <cmath>
#include <cstdint>
#include <sstream>
#include <stdexcept>

namespace fwdgrad::detail {

template <typename... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) {
    std::ostringstream message;
    message.precision(12);
    message << "fwdgrad::theory: ";
    (message << ... << parts) << '.';
    throw std::invalid_argument(message.str());
  }
}

inline void require_positive(const char* name, double value) {
  require(std::isfinite(value) && value > 0, name, " must be finite and positive, but is ", value);
}

inline void require_variance(double variance) {
  require(std::isfinite(variance) && variance >= 0,
          "the variance constant must be given, finite and not negative, but is ", variance);
}

inline void require_steps(int64_t steps) {
  require(steps >= 0, "the number of steps must not be negative, but is ", steps);
}

}  // namespace fwdgrad::detail
