#include "apps/support/neighbours.h"

#include <sched.h>
#include <sys/utsname.h>

#include <algorithm>
#include <cstring>
#include <string_view>

namespace fwdgrad::apps {
namespace {

struct Seat {
  utsname machine;
  /// Empty if the system does not tell.
  cpu_set_t cores;
};

}  // namespace

Neighbours find_neighbours(Communicator& ranks) {
  Seat own{};
  uname(&own.machine);
  sched_getaffinity(0, sizeof(own.cores), &own.cores);

  Neighbours result;
  int rivals = 0;
  const auto seats = ranks.gather({reinterpret_cast<const char*>(&own), sizeof(own)});
  for (int64_t rank = 0; rank < ranks.size(); ++rank) {
    Seat other{};
    std::memcpy(&other, seats[rank].data(), std::min(sizeof(other), seats[rank].size()));
    if (std::string_view(other.machine.nodename) == own.machine.nodename) {
      CPU_AND(&other.cores, &other.cores, &own.cores);
      rivals += CPU_COUNT(&other.cores) > 0 ? 1 : 0;
      result.place += rank < ranks.rank() ? 1 : 0;
    }
  }
  result.cores_each = std::max(CPU_COUNT(&own.cores) / std::max(rivals, 1), 1);
  for (const auto& share : ranks.gather(std::to_string(result.cores_each))) {
    result.cores_each = std::min(result.cores_each, std::stoi(share));
  }
  return result;
}

}  // namespace fwdgrad::apps
