// Lets the tuned path answer some of a closure's operators itself.
#pragma once

#include <ATen/core/stack.h>

#include <cstddef>
#include <optional>
#include <span>

#include "fwdgrad/operators/operator_facts.h"

namespace fwdgrad::detail {

/// Serves one run. The operators that it calls itself are not interposed.
class Shortcuts {
 public:
  virtual ~Shortcuts() = default;

  /// Returns the place of an argument that `answer` wants as the closure gave it, so that its
  /// stand-in need not be made.
  virtual std::optional<size_t> spared_argument(const OperatorFacts& facts,
                                                std::span<const c10::IValue> arguments) = 0;

  /// Does what `op.callBoxed(stack)` would do with every stand-in in place, or leaves the stack
  /// alone and returns false. `spared` is what `spared_argument` has just returned.
  virtual bool answer(const c10::OperatorHandle& op, const OperatorFacts& facts,
                      torch::jit::Stack* stack, std::optional<size_t> spared) = 0;
};

}  // namespace fwdgrad::detail
