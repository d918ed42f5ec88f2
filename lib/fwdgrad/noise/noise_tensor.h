// Noise streams as tensors.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "fwdgrad/kernels/stream.h"

namespace fwdgrad::detail {

/// Returns float32 noise of shape `[members, size]`, the same on every device. Row i comes from
/// `first` with its member raised by i.
at::Tensor noise_tensor(const Stream& first, int64_t members, int64_t size, at::Device device);

}  // namespace fwdgrad::detail
