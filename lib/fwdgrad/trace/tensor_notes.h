// Notes on the tensors of a run, which do not keep their memory alive.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <unordered_map>
#include <utility>

namespace fwdgrad::detail {

template <typename Note>
class TensorNotes {
 public:
  void set(const at::Tensor& tensor, Note note) {
    if (notes_.size() >= prune_at_) {
      std::erase_if(notes_, [](const auto& entry) { return entry.second.pin.expired(); });
      prune_at_ = std::max(prune_at_, 2 * notes_.size());
    }
    notes_.insert_or_assign(tensor.unsafeGetTensorImpl(),
                            Entry{.pin = Pin(tensor.getIntrusivePtr()), .note = std::move(note)});
  }

  /// Returns null if `tensor` has no note.
  [[nodiscard]] Note* find(const at::Tensor& tensor) {
    const auto found = notes_.find(tensor.unsafeGetTensorImpl());
    return found == notes_.end() ? nullptr : &found->second.note;
  }

  void erase(const at::Tensor& tensor) { notes_.erase(tensor.unsafeGetTensorImpl()); }
  void clear() { notes_.clear(); }

 private:
  /// A weak pointer keeps a later tensor from taking the address of one that has gone.
  using Pin = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  struct Entry {
    Pin pin;
    Note note;
  };

  std::unordered_map<const c10::TensorImpl*, Entry> notes_;
  /// At this size, the notes on tensors that have gone are dropped.
  size_t prune_at_ = 1024;
};

}  // namespace fwdgrad::detail
