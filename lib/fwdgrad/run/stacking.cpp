// Private LibTorch API: the wrappers that functorch puts round a tensor.
#include "fwdgrad/run/stacking.h"

#include <ATen/core/grad_mode.h>
#include <ATen/functorch/DynamicLayer.h>

#include "fwdgrad/operators/invocation.h"

namespace fwdgrad::detail {
namespace {

/// Takes off the wrappers of the pass whose vmap has `level`, and ignores any tangent.
std::optional<Stacked> peeled(const at::Tensor& tensor, int64_t level) {
  const at::Tensor* inner = &tensor;
  if (const auto* wrapper = at::functorch::maybeGetTensorWrapper(*inner)) {
    if (wrapper->level() != level + 1) {
      return std::nullopt;
    }
    inner = &wrapper->value();
  }
  const auto* batched = at::functorch::maybeGetBatchedImpl(*inner);
  if (batched == nullptr) {
    return is_ordinary(*inner) ? std::optional(Stacked{.shared = *inner}) : std::nullopt;
  }
  if (batched->level() != level || !is_ordinary(batched->value())) {
    return std::nullopt;
  }
  const PlainOperators plainly;
  const at::Tensor& values = batched->value();
  return Stacked{.each = batched->bdim() == 0 ? values : values.movedim(batched->bdim(), 0)};
}

}  // namespace

bool Stacking::may_answer() const {
  return is_current() && !at::GradMode::is_enabled() &&
         (!dual || c10::AutogradState::get_tls_state().get_fw_grad_mode());
}

bool Stacking::is_current() const {
  return at::functorch::getDynamicLayerStack().size() == (level > 0 ? 2 : 0);
}

std::optional<Stacked> Stacking::open(const at::Tensor& tensor) const {
  auto parts = peeled(tensor, level);
  if (!parts || (dual && parts->varies())) {
    return std::nullopt;
  }
  const at::Tensor& tangent = tensor._fw_grad(kOnlyDualLevel);
  if (!tangent.defined()) {
    return parts;
  }
  if (dual && level == 0 && tangent.dtype() == tensor.dtype()) {
    return Stacked{.shared = tensor._fw_primal(kOnlyDualLevel), .each = tangent.unsqueeze(0)};
  }
  const auto tangents = dual ? peeled(tangent, level) : std::nullopt;
  if (!tangents || !tangents->varies() || tangents->dtype() != parts->dtype()) {
    return std::nullopt;
  }
  parts->each = tangents->each;
  return parts;
}

at::Tensor Stacking::close(const Stacked& parts) const {
  if (level == 0) {
    const auto only = parts.is_constant() ? at::Tensor() : parts.each.squeeze(0).variable_data();
    if (dual && only.defined()) {
      parts.shared._set_fw_grad(only, kOnlyDualLevel, /*is_inplace_op=*/false);
    }
    return parts.varies() ? only : parts.shared;
  }
  const auto wrapped = [&](const at::Tensor& tensor) {
    return at::functorch::makeTensorWrapper(tensor, level + 1);
  };
  if (parts.is_constant()) {
    return wrapped(parts.shared);
  }
  auto each = wrapped(at::functorch::makeBatched(parts.each, 0, level));
  if (parts.varies()) {
    return each;
  }
  auto result = wrapped(parts.shared);
  result._set_fw_grad(each, kOnlyDualLevel, /*is_inplace_op=*/false);
  return result;
}

at::Tensor Stacking::empty_for(const at::Tensor& like, at::IntArrayRef sizes) const {
  c10::DimVector shape{members};
  shape.append(sizes.begin(), sizes.end());
  return like.new_empty(shape);
}

}  // namespace fwdgrad::detail
