#include "fwdgrad/runtime/free_memory.h"

#include <utility>

#ifdef FWDGRAD_HAS_CUDA
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#endif

namespace fwdgrad::detail {

std::optional<int64_t> free_memory([[maybe_unused]] c10::Device device) {
#ifdef FWDGRAD_HAS_CUDA
  if (device.is_cuda()) {
    const c10::cuda::CUDAGuard guard(device);
    const auto index = c10::cuda::current_device();
    const auto stats = c10::cuda::CUDACachingAllocator::getDeviceStats(index);
    const int64_t reserved = stats.reserved_bytes.front().current;
    // The driver is slow to answer, so it is asked again only when LibTorch's share has changed.
    thread_local std::pair<int64_t, int64_t> asked_at{-1, -1};
    thread_local size_t unreserved = 0;
    if (const std::pair<int64_t, int64_t> now{index, reserved}; now != asked_at) {
      size_t total = 0;
      C10_CUDA_CHECK(cudaMemGetInfo(&unreserved, &total));
      asked_at = now;
    }
    // LibTorch keeps the blocks that tensors have freed, and the driver counts those as taken.
    return static_cast<int64_t>(unreserved) + reserved - stats.allocated_bytes.front().current;
  }
#endif
  return std::nullopt;
}

}  // namespace fwdgrad::detail
