#include "fwdgrad/trace/weight_views.h"

#include <algorithm>

#include "fwdgrad/operators/unwrapped.h"
#include "fwdgrad/trace/weight_memory.h"

namespace fwdgrad::detail {

WeightViews::WeightViews(at::TensorList parameters) : parameters_(parameters) {
  for (size_t place = 0; place < parameters.size(); ++place) {
    known_.emplace(parameters[place].unsafeGetTensorImpl(), Known{.place = place});
  }
}

std::optional<size_t> WeightViews::place_of(const at::Tensor& tensor) const {
  const auto found = known_.find(tensor.unsafeGetTensorImpl());
  return found == known_.end() ? std::nullopt : std::optional(found->second.place);
}

bool WeightViews::follow(const OperatorFacts& facts, std::span<const c10::IValue> arguments,
                         std::span<c10::IValue> results) {
  const auto place = facts.rearranges && holds_tensor(arguments[0])
                         ? place_of(arguments[0].toTensor())
                         : std::nullopt;
  if (!place) {
    return false;
  }
  const at::Tensor& parameter = parameters_[*place];
  const Known known{.place = *place,
                    .is_transpose = facts.name == "aten::t" && parameter.dim() == 2 &&
                                    arguments[0].toTensor().is_same(parameter)};
  // Any other view is known by its strides, which must mean the same in a contiguous stand-in.
  bool all = true;
  for_each_tensor(results, [&](const at::Tensor& result) {
    const bool has_strides = parameter.is_contiguous() && is_ordinary(result) &&
                             result.is_alias_of(parameter) && result.dtype() == parameter.dtype();
    all &= result.is_same(parameter) || has_strides || (known.is_transpose && is_ordinary(result));
  });
  if (all) {
    replace_each_tensor(results[0], [&](const at::Tensor& view) { return remember(view, known); });
  }
  return all;
}

const at::Tensor& WeightViews::remember(const at::Tensor& view, const Known& known) {
  if (view.is_same(parameters_[known.place])) {
    return parameters_[known.place];
  }
  auto& views = views_[known.place];
  const auto twin = std::ranges::find_if(
      views, [&](const at::Tensor& other) { return has_same_entries(other, view); });
  if (twin != views.end()) {
    return *twin;
  }
  known_.emplace(view.unsafeGetTensorImpl(), known);
  return views.emplace_back(view);
}

at::Tensor WeightViews::same_view_of(const at::Tensor& stand_in, const at::Tensor& view) const {
  const Known& known = known_.at(view.unsafeGetTensorImpl());
  return known.is_transpose ? stand_in.t()
                            : stand_in.as_strided(view.sizes(), view.strides(), offset_of(view));
}

at::Tensor WeightViews::same_view_of_each(const at::Tensor& stand_ins,
                                          const at::Tensor& view) const {
  if (known_.at(view.unsafeGetTensorImpl()).is_transpose) {
    return stand_ins.mT();
  }
  auto sizes = view.sizes().vec();
  auto strides = view.strides().vec();
  sizes.insert(sizes.begin(), stand_ins.size(0));
  strides.insert(strides.begin(), stand_ins.stride(0));
  return stand_ins.as_strided(sizes, strides, offset_of(view));
}

int64_t WeightViews::offset_of(const at::Tensor& view) const {
  const size_t place = known_.at(view.unsafeGetTensorImpl()).place;
  return view.storage_offset() - parameters_[place].storage_offset();
}

std::optional<WeightPart> WeightViews::part_of(const at::Tensor& weight, bool inputs_first) const {
  const auto found = known_.find(weight.unsafeGetTensorImpl());
  if (found == known_.end() || parameters_[found->second.place].dim() < 2) {
    return std::nullopt;
  }
  const size_t place = found->second.place;
  const bool is_transpose = found->second.is_transpose;
  const at::Tensor& parameter = parameters_[place];
  // The parameter's rows are the weight's first dimension, or else its second.
  const auto part = [&](int64_t first_row, bool rows_first) {
    return WeightPart{.place = place,
                      .first_row = first_row,
                      .rows = weight.size(rows_first ? 0 : 1),
                      .rows_are_inputs = rows_first ? inputs_first : !inputs_first};
  };
  if (weight.is_same(parameter) || is_transpose) {
    return part(0, /*rows_first=*/!is_transpose);
  }
  const int64_t columns = parameter.numel() / parameter.size(0);
  const bool rows_first = weight.is_contiguous() && weight.numel() == weight.size(0) * columns;
  const bool rows_second = weight.dim() == 2 && weight.size(0) == columns &&
                           weight.stride(0) == 1 && weight.stride(1) == columns;
  if (offset_of(weight) % columns != 0 || !(rows_first || rows_second)) {
    return std::nullopt;
  }
  return part(offset_of(weight) / columns, rows_first);
}

}  // namespace fwdgrad::detail
