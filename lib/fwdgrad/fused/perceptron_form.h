// The operators of which a perceptron and its loss are made, as rules that say what each result is
// known to be.
#pragma once

#include <ATen/core/ivalue.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "fwdgrad/fused/perceptron_batch.h"

namespace fwdgrad::detail {

/// What a tensor is, as a function of the parameters. It goes by the order of the entries, so a
/// tensor keeps its form in another shape.
struct Form {
  enum class Stage : uint8_t {
    /// The transpose of the weight that follows `layers` layers.
    kTransposedWeight,
    /// The last of `layers` layers before its activation, and after it.
    kAffine,
    kActivated,
    /// All layers.
    kOutputs,
    kLogProbabilities,
    /// The outputs less the targets, or the reverse.
    kErrors,
    /// Terms that add up to `batch.loss`.
    kTerms,
  };

  Stage stage = Stage::kAffine;
  size_t layers = 0;
  /// As much of it as is known so far, but without the parameters. Its tensors are copies.
  PerceptronBatch batch{};
};

/// An argument of an operator.
struct Operand {
  const c10::IValue* value = nullptr;
  /// Null unless it is a tensor of a known form.
  const Form* form = nullptr;
  /// Whether it does not depend on any parameter.
  bool constant = false;
};

/// An operator that has run, and has one tensor as its result.
struct Operation {
  /// Without "aten::", and without the underscore of an operator that works in place.
  std::string_view name;
  std::span<const Operand> operands;
  const at::Tensor& result;
  /// The weights and biases, in the order of the layers.
  at::TensorList parameters;
};

/// Whether there is a rule for the operator of this name.
bool has_form_rule(std::string_view name);

/// Returns the form of the result, or nothing if no rule proves one.
std::optional<Form> form_of_result(const Operation& operation);

}  // namespace fwdgrad::detail
