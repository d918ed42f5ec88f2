#include "fwdgrad/trace/journal.h"

#include <mutex>

#include "fwdgrad/operators/unwrapped.h"

namespace fwdgrad::detail {

void Journal::note_values(const at::Tensor& tensor, const at::Tensor& values) {
  if (!noted_values_.emplace(tensor.const_data_ptr(), tensor.sizes().vec(), tensor.strides().vec())
           .second) {
    return;
  }
  at::Tensor shown = (values.defined() ? values : tensor).variable_data();
  for (int64_t dim = 0; dim < shown.dim(); ++dim) {
    // copy_ refuses a target that shows one value in several places.
    shown = tensor.stride(dim) == 0 ? shown.slice(dim, 0, 1) : shown;
  }
  values_.push_back({.memory = tensor.storage().getWeakStorageImpl(),
                     .offset = tensor.storage_offset(),
                     .strides = tensor.strides().vec(),
                     .values = shown.clone()});
}

void Journal::note_shape(const at::Tensor& tensor) {
  if (noted_objects_.insert(tensor.unsafeGetTensorImpl()).second) {
    const auto before = tensor.variable_data();
    shapes_.emplace_back(tensor, tensor.is_sparse() ? before.clone() : before);
  }
}

void Journal::note_history(const at::Tensor& tensor) {
  if (tensor.requires_grad()) {
    return;
  }
  using Weak = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  note([whole = Weak((tensor.is_view() ? tensor._base() : tensor).getIntrusivePtr())] {
    if (const at::Tensor alive(whole.lock()); alive.defined() && alive.requires_grad()) {
      alive.detach_();
    }
    return false;
  });
}

void Journal::note(const at::Generator& generator) {
  if (noted_objects_.insert(generator.unsafeGetGeneratorImpl()).second) {
    auto handle = generator;
    const std::scoped_lock reading(handle.mutex());
    note([handle, state = handle.get_state()]() mutable {
      const std::scoped_lock writing(handle.mutex());
      handle.set_state(state);
      return true;
    });
  }
}

void Journal::note_outcome_in(Journal& other) {
  forget_own_tensors();
  for (const auto& [tensor, before] : shapes_) {
    other.note_shape(tensor);
  }
  for (const Values& noted : values_) {
    if (const auto place = noted.place(); place.defined()) {
      other.note_values(place);
    }
  }
}

void Journal::forget(const std::unordered_set<const void*>& addresses) {
  std::erase_if(shapes_, [&](const auto& noted) {
    return addresses.contains(noted.first.unsafeGetTensorImpl());
  });
  std::erase_if(values_, [&](const Values& noted) {
    return noted.memory.expired() || addresses.contains(noted.memory.lock().get());
  });
}

bool Journal::undo_shapes() {
  const c10::impl::ExcludeDispatchKeyGuard plainly(kTransformKeys);
  forget_own_tensors();
  for (const auto& [tensor, before] : shapes_) {
    tensor.set_data(before);
  }
  return !std::exchange(shapes_, {}).empty();
}

bool Journal::undo() {
  const c10::impl::ExcludeDispatchKeyGuard plainly(kTransformKeys);
  bool changed = undo_shapes();
  // Two notes may overlap, and the earlier has the earlier values.
  for (; !values_.empty(); values_.pop_back()) {
    if (const auto place = values_.back().place(); place.defined()) {
      place.copy_(values_.back().values);
      changed = true;
    }
  }
  for (const auto& undo_other : others_) {
    changed |= undo_other();
  }
  keep();
  return changed;
}

void Journal::keep() {
  values_.clear();
  shapes_.clear();
  others_.clear();
  noted_values_.clear();
  noted_objects_.clear();
}

at::Tensor Journal::Values::place() const {
  auto alive = memory.lock();
  return alive ? values.new_empty({0}).set_(c10::Storage(std::move(alive)), offset, values.sizes(),
                                            strides)
               : at::Tensor();
}

void Journal::forget_own_tensors() {
  // A tensor that only the journal holds was the closure's own. To drop one may free its base too.
  const auto is_own = [](const auto& noted) { return noted.first.use_count() == 1; };
  while (std::erase_if(shapes_, is_own) > 0) {
  }
}

}  // namespace fwdgrad::detail
