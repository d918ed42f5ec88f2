// What an operator's rule is given, and the means to take dual tensors apart and to make them.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_make_dual.h>
#include <ATen/ops/_unpack_dual.h>
#include <ATen/ops/zeros_like.h>

#include <cstddef>
#include <utility>

#include "fwdgrad/operators/operator_facts.h"

namespace fwdgrad::detail {

/// LibTorch has one forward-mode level at a time, and always gives it this number.
inline constexpr int64_t kOnlyDualLevel = 0;

inline bool has_tangent(const c10::IValue& value) {
  return holds_tensor(value) && value.toTensor()._fw_grad(kOnlyDualLevel).defined();
}

/// Attaches `tangent` to `value`, which must have none.
inline at::Tensor with_tangent(const at::Tensor& value, const at::Tensor& tangent) {
  return at::_make_dual(value, tangent.to(value.scalar_type()).expand_as(value), kOnlyDualLevel);
}

/// One call of an operator, which a rule may run as it is or with other arguments.
struct Invocation {
  c10::OperatorHandle op;
  torch::jit::Stack arguments;

  [[nodiscard]] const at::Tensor& tensor(size_t place) const { return arguments[place].toTensor(); }

  /// The argument at `place` without its tangent.
  [[nodiscard]] at::Tensor value(size_t place) const {
    return has_tangent(arguments[place])
               ? std::get<0>(at::_unpack_dual(tensor(place), kOnlyDualLevel))
               : tensor(place);
  }

  /// The tangent of the argument at `place`, which is zero if it has none.
  [[nodiscard]] at::Tensor tangent(size_t place) const {
    return has_tangent(arguments[place])
               ? std::get<1>(at::_unpack_dual(tensor(place), kOnlyDualLevel))
               : at::zeros_like(tensor(place));
  }

  [[nodiscard]] Invocation with(size_t place, c10::IValue argument) const {
    Invocation changed = *this;
    changed.arguments[place] = std::move(argument);
    return changed;
  }

  [[nodiscard]] Invocation without_tangents() const {
    Invocation changed = *this;
    for (size_t place = 0; place < arguments.size(); ++place) {
      if (has_tangent(arguments[place])) {
        changed.arguments[place] = value(place);
      }
    }
    return changed;
  }

  [[nodiscard]] bool in_place() const { return op.schema().name().ends_with('_'); }

  /// Runs LibTorch's own operator. An in-place one works on a copy, so that it can run again.
  [[nodiscard]] torch::jit::Stack results() const {
    auto stack = arguments;
    if (in_place()) {
      stack[0] = tensor(0).clone();
    }
    op.callBoxed(stack);
    return stack;
  }

  [[nodiscard]] at::Tensor result() const { return results()[0].toTensor(); }
};

}  // namespace fwdgrad::detail
