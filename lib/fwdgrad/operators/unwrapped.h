// Private LibTorch API: the wrappers that functorch puts round a tensor.
#pragma once

#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/functorch/TensorWrapper.h>

#include <cstdint>
#include <optional>

namespace fwdgrad::detail {

/// While a thread excludes these keys, its operators bypass a batched pass.
inline constexpr c10::DispatchKeySet kTransformKeys{
    c10::DispatchKey::FuncTorchDynamicLayerFrontMode,
    c10::DispatchKey::FuncTorchDynamicLayerBackMode};

/// Returns the plain tensor inside any number of wrappers, as a closure's own transforms make.
inline const at::Tensor& innermost(const at::Tensor& tensor) {
  for (const at::Tensor* inner = &tensor;;) {
    if (const auto* wrapper = at::functorch::maybeGetTensorWrapper(*inner)) {
      inner = &wrapper->value();
    } else if (const auto* batched = at::functorch::maybeGetBatchedImpl(*inner)) {
      inner = &batched->value();
    } else {
      return *inner;
    }
  }
}

/// Whether the tensor is dense real values in memory, and not of a subclass or inside a transform.
inline bool is_ordinary(const at::Tensor& tensor) {
  return innermost(tensor).is_same(tensor) && tensor.has_storage() && !tensor.is_nested() &&
         !tensor.is_complex() && !tensor.is_quantized() && !tensor._is_zerotensor() &&
         !tensor.key_set().has_any(c10::python_ks | c10::functorch_transforms_ks);
}

/// The plain tensor behind a result.
struct Unwrapped {
  at::Tensor value;
  /// The dimension that runs over the members, if it differs between them.
  std::optional<int64_t> members;

  explicit Unwrapped(const at::Tensor& tensor) {
    const auto* wrapper = at::functorch::maybeGetTensorWrapper(tensor);
    value = wrapper != nullptr ? wrapper->value() : tensor;
    if (const auto* batched = at::functorch::maybeGetBatchedImpl(value)) {
      members = batched->bdim();
      value = at::Tensor(batched->value());
    }
  }

  /// Returns the value with the members first. A value that they share counts as one member's.
  [[nodiscard]] at::Tensor by_member() const {
    return members ? value.movedim(*members, 0) : value.unsqueeze(0);
  }

  /// Identifies the memory that the tensor shares with its views. Null if it has none of its own,
  /// as a sparse tensor does not.
  [[nodiscard]] const c10::StorageImpl* memory() const {
    return value.defined() && value.has_storage() ? value.storage().unsafeGetStorageImpl()
                                                  : nullptr;
  }
};

}  // namespace fwdgrad::detail
