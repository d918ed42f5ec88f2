#include "fwdgrad/backends/tuned/weight_views.h"

#include <algorithm>

#include "fwdgrad/backends/torch/operator_facts.h"
#include "fwdgrad/backends/torch/unwrapped.h"
#include "fwdgrad/backends/torch/weight_memory.h"

namespace fwdgrad::detail {

at::Tensor WeightPart::of(const at::Tensor& matrix) const {
  const auto part = matrix.flatten(1).narrow(0, first_row, rows);
  return flipped ? part.t() : part;
}

WeightViews::WeightViews(at::TensorList parameters) : parameters_(parameters) {
  for (size_t place = 0; place < parameters.size(); ++place) {
    places_.emplace(parameters[place].unsafeGetTensorImpl(), place);
  }
}

std::optional<size_t> WeightViews::place_of(const at::Tensor& tensor) const {
  const auto found = places_.find(tensor.unsafeGetTensorImpl());
  return found == places_.end() ? std::nullopt : std::optional(found->second);
}

bool WeightViews::follow(std::span<c10::IValue> results, size_t place) {
  const at::Tensor& parameter = parameters_[place];
  // A view's strides and offset then mean the same in any other contiguous tensor of that shape.
  const bool plain_layout = parameter.is_contiguous() && fills_its_memory(parameter);
  bool all = true;
  for_each_tensor(results, [&](const at::Tensor& result) {
    all &= result.is_same(parameter) ||
           (plain_layout && is_ordinary(result) && result.is_alias_of(parameter) &&
            result.dtype() == parameter.dtype());
  });
  if (all) {
    replace_each_tensor(results[0], [&](const at::Tensor& view) { return remember(view, place); });
  }
  return all;
}

bool WeightViews::follow(const Call& call) {
  const auto place = call.facts.rearranges && holds_tensor(call.arguments[0])
                         ? place_of(call.arguments[0].toTensor())
                         : std::nullopt;
  return place && follow(call.results, *place);
}

const at::Tensor& WeightViews::remember(const at::Tensor& view, size_t place) {
  if (view.is_same(parameters_[place])) {
    return parameters_[place];
  }
  auto& known = views_[place];
  const auto twin = std::ranges::find_if(known, [&](const at::Tensor& other) {
    return other.sizes() == view.sizes() && other.strides() == view.strides() &&
           other.storage_offset() == view.storage_offset();
  });
  if (twin != known.end()) {
    return *twin;
  }
  places_.emplace(view.unsafeGetTensorImpl(), place);
  return known.emplace_back(view);
}

std::optional<WeightPart> WeightViews::part_of(const at::Tensor& weight, bool transposed) const {
  const auto place = place_of(weight);
  if (!place || parameters_[*place].dim() < 2) {
    return std::nullopt;
  }
  const at::Tensor& parameter = parameters_[*place];
  if (weight.is_same(parameter)) {
    return WeightPart{.place = *place, .rows = parameter.size(0), .flipped = transposed};
  }
  const int64_t columns = parameter.numel() / parameter.size(0);
  const bool straight = weight.is_contiguous() && weight.numel() == weight.size(0) * columns;
  const bool turned = weight.dim() == 2 && weight.size(0) == columns && weight.stride(0) == 1 &&
                      weight.stride(1) == columns;
  if (weight.storage_offset() % columns != 0 || !(straight || turned)) {
    return std::nullopt;
  }
  return WeightPart{.place = *place,
                    .first_row = weight.storage_offset() / columns,
                    .rows = weight.size(straight ? 0 : 1),
                    .flipped = straight == transposed};
}

}  // namespace fwdgrad::detail
