// A statistic with its uncertainty.
#pragma once

#include <ATen/core/Tensor.h>

#include <cmath>

namespace fwdgrad {

struct Measured {
  double value = 0;
  /// By the jackknife.
  double standard_error = 0;
};

namespace detail {

/// `left_out` holds the statistic without each group of samples in turn.
inline Measured jackknife(const at::Tensor& value, const at::Tensor& left_out) {
  const auto spread = left_out.sub(left_out.mean()).square().mean().item<double>();
  return {.value = value.item<double>(),
          .standard_error = std::sqrt(spread * static_cast<double>(left_out.numel() - 1))};
}

}  // namespace detail
}  // namespace fwdgrad
