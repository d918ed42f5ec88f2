#include "fwdgrad/runtime/heap.h"

#include <c10/core/CPUAllocator.h>

#include <mutex>

namespace fwdgrad::detail {

// When a block of up to 32 MiB is freed, malloc starts to serve that size from its heap, and to
// keep twice as much there: see M_MMAP_THRESHOLD in mallopt(3). This one's pages are never touched.
void keep_freed_memory() {
  static std::once_flag once;
  std::call_once(once, [] { c10::GetCPUAllocator()->allocate(size_t{30} << 20); });
}

}  // namespace fwdgrad::detail
