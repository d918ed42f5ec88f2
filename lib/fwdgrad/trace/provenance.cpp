#include "fwdgrad/trace/provenance.h"

#include <torch/csrc/profiler/orchestration/observer.h>

#include <algorithm>
#include <stdexcept>

namespace fwdgrad::detail {
namespace {

int64_t members_in(const Unwrapped& tensor) {
  return tensor.members ? std::max<int64_t>(tensor.value.size(*tensor.members), 1) : 1;
}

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
  footprint_ = {};
}

void Provenance::note_made(const Unwrapped& tensor) {
  make_room();
  const auto& memory = tensor.value.storage();
  const Made made{.memory = memory.getWeakStorageImpl(),
                  .run = run_,
                  .batched = tensor.members.has_value(),
                  .bytes = static_cast<int64_t>(memory.nbytes()) / members_in(tensor)};
  bytes_ += made_.try_emplace(tensor.memory(), made).second ? made.bytes : 0;
  ++footprint_.results;
  footprint_.total += made.bytes;
  // Looking for freed memory takes time, and matters only to a peak that is clearly new.
  if (bytes_ > footprint_.peak + (footprint_.peak / 16)) {
    forget_freed();
    footprint_.peak = std::max(footprint_.peak, bytes_);
    check_limit();
  }
}

void Provenance::check_limit() const {
  TORCH_CHECK(
      !limit_ || (footprint_.peak <= limit_->peak &&
                  footprint_.largest_argument <= limit_->largest_argument),
      "fwdgrad: the loss takes more memory than in the last step, so the step starts again.");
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
  const int64_t bytes = tensor.value.numel() * tensor.value.element_size() / members_in(tensor);
  if (bytes > footprint_.largest_argument) {
    footprint_.largest_argument = bytes;
    check_limit();
  }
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
  if (torch::profiler::impl::profilerEnabled()) {
    return;  // The profiler itself keeps operators' inputs when it records their shapes.
  }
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
