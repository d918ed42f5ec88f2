// How many members of a closure go into one pass, and what else the memory budget then allows.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "fwdgrad/core/layout.h"

namespace fwdgrad::detail {

/// What one member holds.
struct MemberSize {
  /// Its noise, as it is drawn.
  const Layout& noise;
  /// Whether that goes to layers as offsets.
  bool has_offsets = false;
  /// Of any other noise, such as low-rank noise that has to be formed.
  int64_t other_bytes = 0;
  /// The peak of a plain pass, if it is known.
  std::optional<int64_t> activation_bytes{};
  /// The mean size of an operator's result in that pass, or 0.
  int64_t result_bytes = 0;
  /// Whether a pass is a window of an unroll, whose many small operators repay the largest chunks.
  bool is_unrolled = false;
};

struct ChunkPlan {
  int64_t members = 1;
  /// Whether `most_spare_bytes` may be used beside the members.
  bool has_spare_memory = false;
  /// Set if a pass holds so little that its cost lies in the number of its operators. It is the
  /// most bytes of activations for which that would still be so.
  std::optional<int64_t> cheap_up_to{};

  /// The memory for layers' unperturbed outputs, which are kept from pass to pass. Where no budget
  /// was given, a model too large for the default may keep as much as its `weights` take.
  static int64_t most_spare_bytes(const Chunking& chunking, const Layout& weights) {
    const int64_t least = chunking.memory_budget == 0 ? member_bytes(weights) : 0;
    return weights.device.is_cpu() ? std::max(chunking.budget(weights.device) / 4, least) : 0;
  }

  /// Plans for `count` members.
  static ChunkPlan of(const Chunking& chunking, const MemberSize& size, int64_t count);
};

}  // namespace fwdgrad::detail
