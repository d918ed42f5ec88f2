// How much memory a GPU has left.
#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <optional>

namespace fwdgrad::detail {

/// Returns the bytes that new tensors could take on a CUDA device, and nothing for other devices.
std::optional<int64_t> free_memory(c10::Device device);

}  // namespace fwdgrad::detail
