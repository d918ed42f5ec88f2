// Rules that answer common operators on plain stacked tensors. LibTorch's own give the same
// results, but its tangent formulas repeat for every member what only the shared value decides, and
// each operator that passes through functorch costs several times a plain one.
#pragma once

#include <c10/util/SmallVector.h>

#include <optional>
#include <span>

#include "fwdgrad/operators/operator_facts.h"
#include "fwdgrad/run/stacking.h"

namespace fwdgrad::detail {

/// One call of an operator that writes to nothing and returns one tensor.
struct StackedCall {
  const c10::OperatorHandle& op;
  std::span<const c10::IValue> arguments;
  /// For each argument. It is undefined if that is no tensor.
  c10::SmallVector<Stacked, 8> tensors;
  const Stacking& stacking;

  using Replacement = std::pair<size_t, c10::IValue>;
  /// Runs the operator on the shared values, but for the arguments in the places given. A tensor
  /// with no shared value is replaced by the members' values, aligned for broadcasting.
  [[nodiscard]] at::Tensor run(std::initializer_list<Replacement> replaced = {}) const;

  /// Whether every tensor has the first one's floating-point dtype, or is a number that the closure
  /// wrote. No promotion of types then depends on how many dimensions a tensor has.
  [[nodiscard]] bool has_one_dtype() const;
  /// The most dimensions that a tensor has.
  [[nodiscard]] int64_t dims() const;
};

/// Returns a result in memory of its own, or nothing if it does not cover these arguments.
using StackedRule = std::optional<Stacked> (*)(const StackedCall&);

/// Returns null if the operator has no rule in this kind of pass.
StackedRule stacked_rule_for(const c10::OperatorHandle& op, const OperatorFacts& facts,
                             const Stacking& stacking);

/// Takes the arguments apart, and applies `rule`.
std::optional<Stacked> run_stacked(StackedRule rule, const c10::OperatorHandle& op,
                                   std::span<const c10::IValue> arguments,
                                   const Stacking& stacking);

}  // namespace fwdgrad::detail
