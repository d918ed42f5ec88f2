// For some operators, LibTorch's forward-mode rule disagrees with its backward one, or its batching
// rule with a loop over the members. docs/operators.md lists them.
#pragma once

#include <ATen/core/stack.h>

namespace c10 {
class OperatorHandle;
}  // namespace c10

namespace fwdgrad::detail {

/// Does what `op.callBoxed(stack)` does, but by our own rule where LibTorch's would be wrong.
/// Any other operator costs one hash lookup more. No rule makes the host wait for a device.
void call_with_right_tangents(const c10::OperatorHandle& op, torch::jit::Stack* stack);

}  // namespace fwdgrad::detail
