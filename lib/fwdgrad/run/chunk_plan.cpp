#include "fwdgrad/run/chunk_plan.h"

#include <algorithm>

namespace fwdgrad::detail {
namespace {

constexpr int64_t kCheapPassBytes = int64_t{1} << 20;
/// A CPU is fastest while a chunk's activations stay in its last cache.
constexpr int64_t kCpuActivationBytes = int64_t{12} << 20;

/// But an operator with a smaller result than this costs more to call than to compute, as in a
/// recurrent layer.
constexpr int64_t kCpuResultBytes = int64_t{1} << 19;

/// Offsets meet their noise one layer at a time, so only the largest tensor must be small enough
/// for `Chunking`'s idea of a fast chunk.
Layout largest_part(const Layout& layout) {
  return {.entries = {std::ranges::max(layout.entries, {}, &Layout::Entry::size)},
          .device = layout.device};
}

}  // namespace

ChunkPlan ChunkPlan::of(const Chunking& chunking, const MemberSize& size, int64_t count) {
  const bool on_cpu = size.noise.device.is_cpu();
  const int64_t budget = chunking.budget(size.noise.device);
  const int64_t activations = size.activation_bytes.value_or(0);
  const int64_t bytes = member_bytes(size.noise) + size.other_bytes + activations;
  // A member takes about three times its bytes, so one must fit in a quarter of a given budget for
  // another quarter to be spare.
  const bool has_spare =
      on_cpu && size.activation_bytes && (chunking.memory_budget == 0 || bytes <= budget / 4);
  const int64_t spare = has_spare ? budget / 4 : 0;

  const Layout fastest = size.has_offsets ? largest_part(size.noise) : size.noise;
  int64_t members = Chunking{.size = chunking.size, .memory_budget = budget - spare}.members(
      fastest, bytes - member_bytes(fastest));
  // Both steps of an unrolled pair share a pass, and so each has half of the budget.
  if (size.is_unrolled) {
    members =
        Chunking{.size = chunking.size, .memory_budget = std::max<int64_t>(budget / 2, 1)}.most(
            size.noise, size.other_bytes + activations);
  } else if (chunking.size == 0 && on_cpu && activations > 0) {
    const int64_t repaying_calls = size.result_bytes > 0 ? kCpuResultBytes / size.result_bytes : 0;
    members = std::clamp<int64_t>(std::max(kCpuActivationBytes / activations, repaying_calls), 1,
                                  members);
  }
  members = std::min(members, count);

  const int64_t cheap = size.is_unrolled ? budget / 6 : std::min(kCheapPassBytes, budget / 8);
  const int64_t room = (cheap / members) - bytes;
  const bool is_cheap = size.activation_bytes && !size.has_offsets && room >= 0;
  return {.members = members,
          .has_spare_memory = has_spare,
          .cheap_up_to = is_cheap ? std::optional(activations + room) : std::nullopt};
}

}  // namespace fwdgrad::detail
