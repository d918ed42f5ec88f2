#include "fwdgrad/backends/torch/provenance.h"

#include <algorithm>
#include <stdexcept>

namespace fwdgrad::detail {
namespace {

[[noreturn]] void refuse_kept_batch() {
  // Not a c10::Error, since a loop over the members would meet the same tensor.
  throw std::invalid_argument(
      "fwdgrad::Estimator: the closure keeps a tensor from each of its calls, as in a list or a "
      "running total, but ES calls it several times with perturbed weights. Keep only the latest "
      "tensor, which will be the unperturbed one, and collect it after the step. To see every "
      "member's own values, set `batched` false.");
}

}  // namespace

void Provenance::start_run() {
  ++run_;
  earlier_runs_kept_ = anything_kept();
  peak_bytes_ = 0;
}

void Provenance::note_made(const Unwrapped& tensor) {
  make_room();
  const auto& memory = tensor.value.storage();
  const int64_t members = tensor.members ? tensor.value.size(*tensor.members) : 1;
  const Made made{.memory = memory.getWeakStorageImpl(),
                  .run = run_,
                  .batched = tensor.members.has_value(),
                  .bytes = static_cast<int64_t>(memory.nbytes()) / members};
  bytes_ += made_.try_emplace(tensor.memory(), made).second ? made.bytes : 0;
  // Looking for freed memory takes time, and matters only to a new peak.
  if (bytes_ > peak_bytes_) {
    forget_freed();
    peak_bytes_ = std::max(peak_bytes_, bytes_);
    TORCH_CHECK(peak_bytes_ <= peak_limit_.value_or(peak_bytes_), "the loss has grown");
  }
}

void Provenance::forget(const Unwrapped& tensor) {
  if (const auto entry = made_.extract(tensor.memory())) {
    bytes_ -= entry.mapped().bytes;
  }
}

void Provenance::note_view(const Unwrapped& view) {
  make_room();
  views_.emplace_back(view.value.getIntrusivePtr(), view.members.has_value());
}

void Provenance::note_read(const Unwrapped& tensor) {
  const auto found = earlier_runs_kept_ ? made_.find(tensor.memory()) : made_.end();
  if (found != made_.end() && found->second.run != run_) {
    carried_over_ = true;
    if (found->second.batched) {
      refuse_kept_batch();
    }
  }
}

bool Provenance::made_by_this_run(const Unwrapped& tensor) const {
  const auto found = made_.find(tensor.memory());
  return found != made_.end() && found->second.run == run_;
}

bool Provenance::anything_kept() {
  forget_freed();
  return alive_ > 0;
}

void Provenance::refuse_kept_batches(const std::function<void()>& collect_garbage) {
  if (collect_garbage && any_batch_kept()) {
    collect_garbage();
  }
  if (any_batch_kept()) {
    refuse_kept_batch();
  }
}

bool Provenance::any_batch_kept() {
  forget_freed();
  return std::ranges::any_of(made_, [](const auto& entry) { return entry.second.batched; }) ||
         std::ranges::any_of(views_, [](const auto& view) { return view.second; });
}

void Provenance::forget_freed() {
  std::erase_if(made_, [&](const auto& entry) {
    const bool freed = entry.second.memory.expired();
    bytes_ -= freed ? entry.second.bytes : 0;
    return freed;
  });
  std::erase_if(views_, [](const auto& view) { return view.first.expired(); });
  alive_ = made_.size() + views_.size();
}

void Provenance::make_room() {
  // The handle of a freed tensor is a small block that pins the large free ones around it, and a
  // few dozen of those would make the heap of a long unroll a fifth larger.
  if (made_.size() + views_.size() > alive_ + (alive_ / 16)) {
    forget_freed();
  }
}

}  // namespace fwdgrad::detail
