// A gradient estimate, with what was measured on the way.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <vector>

#include "fwdgrad/core/layout.h"
#include "fwdgrad/estimator/options.h"

namespace fwdgrad {

/// Its tensors are on the parameters' device, and have no autograd history.
struct Estimate {
  /// A tensor for each trainable parameter, in order, with that parameter's shape and dtype.
  std::vector<at::Tensor> gradients;
  /// The loss. `Antithetic` and `Plain` never evaluate it, and give the mean of the perturbed ones.
  at::Tensor loss;
  /// The slope along each direction: `[S]`.
  at::Tensor slopes;

  /// The backend that ran; never `kAuto`.
  Backend backend = Backend::kTorch;
  /// Whether the fused backend took the reduced draw.
  bool reduced_draw = false;
  /// Why the torch backend evaluated members one at a time. Empty if it did not.
  std::string loop_reason;

  [[nodiscard]] bool looped() const { return !loop_reason.empty(); }

  /// Returns the gradients as one vector: `[D]`.
  [[nodiscard]] at::Tensor dense() const { return detail::flatten_and_join(gradients); }

  /// Returns how many slopes are not finite. The gradients are the mean over the other members, or
  /// zero if there are none. Waits for the device.
  [[nodiscard]] int64_t failures() const {
    return slopes.numel() - slopes.isfinite().sum().item<int64_t>();
  }

  /// Returns how many slopes are exactly zero. With ES on a loss that is not flat, many zeros mean
  /// that sigma is too small for the dtype, so that both losses round alike. Waits for the device.
  [[nodiscard]] int64_t zero_slopes() const { return slopes.eq(0).sum().item<int64_t>(); }
};

}  // namespace fwdgrad
