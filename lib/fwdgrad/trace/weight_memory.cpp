#include "fwdgrad/trace/weight_memory.h"

namespace fwdgrad::detail {
namespace {

int64_t first_byte(const at::Tensor& tensor) {
  return tensor.storage_offset() * tensor.element_size();
}

}  // namespace

WeightMemory::WeightMemory(at::TensorList parameters) : parameters_(parameters) {
  for (size_t place = 0; place < parameters.size(); ++place) {
    unperturbed_.push_back(parameters[place].variable_data());
    places_.emplace(parameters[place].unsafeGetTensorImpl(), place);
    if (parameters[place].has_storage()) {
      owners_.emplace(parameters[place].storage().unsafeGetStorageImpl(), place);
    }
  }
}

std::optional<size_t> WeightMemory::place_of(const at::Tensor& tensor) const {
  const auto found = places_.find(tensor.unsafeGetTensorImpl());
  return found == places_.end() ? std::nullopt : std::optional(found->second);
}

std::optional<size_t> WeightMemory::owner_of(const at::Tensor& tensor) const {
  if (!tensor.has_storage()) {
    return std::nullopt;
  }
  const auto [first, last] = owners_.equal_range(tensor.storage().unsafeGetStorageImpl());
  for (auto owner = first; owner != last; ++owner) {
    // A parameter with gaps, such as a matrix's column, does not own what lies between its values.
    const at::Tensor& weights = unperturbed_[owner->second];
    const int64_t bytes =
        weights.is_non_overlapping_and_dense() ? weights.numel() * weights.element_size() : 1;
    const int64_t offset = first_byte(tensor) - first_byte(weights);
    if (offset >= 0 && offset < bytes) {
      return owner->second;
    }
  }
  return std::nullopt;
}

std::optional<size_t> WeightMemory::viewed_by(const at::Tensor& tensor) const {
  if (!tensor.is_view()) {
    return std::nullopt;
  }
  const at::Tensor base(tensor._base());
  if (const auto place = place_of(base)) {
    return place;
  }
  // If the parameter is itself a view, LibTorch names the same base for both.
  const auto place = owner_of(tensor);
  return place && parameters_[*place].is_view() && parameters_[*place]._base().is_same(base)
             ? place
             : std::nullopt;
}

std::optional<size_t> WeightMemory::whose_data(const at::Tensor& tensor) const {
  const auto place = owner_of(tensor);
  return place && is_data_of(tensor, unperturbed_[*place]) ? place : std::nullopt;
}

bool has_same_entries(const at::Tensor& left, const at::Tensor& right) {
  return left.is_alias_of(right) && left.storage_offset() == right.storage_offset() &&
         left.dtype() == right.dtype() && left.sizes() == right.sizes() &&
         left.strides() == right.strides();
}

bool is_data_of(const at::Tensor& tensor, const at::Tensor& source) {
  // Views and detach() share their source's count of writes, and data() has one of its own.
  return tensor.unsafeGetTensorImpl()->version_counter().unique() &&
         has_same_entries(tensor, source);
}

}  // namespace fwdgrad::detail
