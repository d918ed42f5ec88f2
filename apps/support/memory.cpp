#include "apps/support/memory.h"

#include <sys/sysinfo.h>

#include <algorithm>
#include <fstream>
#include <string_view>

namespace fwdgrad::apps {

double machine_memory() {
  struct sysinfo machine{};
  sysinfo(&machine);
  double memory = static_cast<double>(machine.totalram) * machine.mem_unit;
  // The file says "max" if the container has no limit.
  if (double limit = 0; std::ifstream("/sys/fs/cgroup/memory.max") >> limit) {
    memory = std::min(memory, limit);
  }
  return memory + (static_cast<double>(machine.totalswap) * machine.mem_unit);
}

bool is_out_of_memory(const std::exception& error) {
  // LibTorch's CPU allocator has no class of error, and another rank's error arrives as text.
  const std::string_view text = error.what();
  const auto says = [&](std::string_view words) {
    return text.find(words) != std::string_view::npos;
  };
  return says("std::bad_alloc") || says("can't allocate memory") || says("CUDA out of memory");
}

}  // namespace fwdgrad::apps
