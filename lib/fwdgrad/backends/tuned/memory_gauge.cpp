#include "fwdgrad/backends/tuned/memory_gauge.h"

#include <ATen/core/ivalue.h>

#include <algorithm>

namespace fwdgrad::detail {

void MemoryGauge::see(const Call& call) {
  for (const auto& result : call.results) {
    if (!result.isTensor() || !result.toTensor().has_storage()) {
      continue;
    }
    const auto& storage = result.toTensor().storage();
    const bool reused = std::ranges::any_of(call.arguments, [&](const c10::IValue& argument) {
      return argument.isTensor() && argument.toTensor().has_storage() &&
             argument.toTensor().storage().is_alias_of(storage);
    });
    if (!reused) {
      blocks_.push_back({.storage = storage.getWeakStorageImpl(),
                         .bytes = static_cast<int64_t>(storage.nbytes())});
      bytes_ += blocks_.back().bytes;
    }
  }
  // Looking for freed blocks takes time, and matters only to a new peak.
  if (bytes_ > peak_) {
    std::erase_if(blocks_, [&](const Block& block) {
      bytes_ -= block.storage.expired() ? block.bytes : 0;
      return block.storage.expired();
    });
    peak_ = std::max(peak_, bytes_);
  }
}

}  // namespace fwdgrad::detail
