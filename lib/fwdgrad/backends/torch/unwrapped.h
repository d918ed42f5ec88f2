// Private LibTorch API: the wrappers that functorch puts round a tensor.
#pragma once

#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/functorch/TensorWrapper.h>

#include <cstdint>
#include <optional>

namespace fwdgrad::detail {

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
};

}  // namespace fwdgrad::detail
