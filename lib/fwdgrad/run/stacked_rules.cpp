#include "fwdgrad/run/stacked_rules.h"

#include <algorithm>
#include <string>
#include <unordered_map>

#include "fwdgrad/run/stacked_formulas.h"

namespace fwdgrad::detail {
namespace {

using StackedRules = std::unordered_map<c10::OperatorHandle, StackedRule>;

StackedRules make_stacked_rules(bool dual) {
  StackedRules rules;
  const auto add = [&](StackedRule rule, std::initializer_list<std::string> names) {
    for (const auto& name : names) {
      if (const auto op = find_operator(name)) {
        rules.emplace(*op, rule);
      }
    }
  };
  add(stacked::batch_norm, {"batch_norm"});
  if (!dual) {
    add(stacked::attention_values, {"scaled_dot_product_attention"});
    add(stacked::cross_entropy_values, {"cross_entropy_loss"});
    return rules;
  }
  add(stacked::attention_tangents, {"scaled_dot_product_attention"});
  add(stacked::cross_entropy_tangents, {"cross_entropy_loss"});
  add(stacked::layer_norm_tangents, {"layer_norm"});
  add(stacked::sum_tangents, {"add.Tensor", "add.Scalar", "sub.Tensor", "sub.Scalar"});
  add(stacked::product_tangents, {"mul.Tensor"});
  add(stacked::linear_tangents, {"mul.Scalar", "div.Tensor", "div.Scalar", "neg"});
  add(stacked::smooth_tangents, {"gelu", "silu", "mish", "elu", "softplus", "tanh", "sigmoid"});
  add(stacked::power_tangents, {"pow.Tensor_Scalar"});
  return rules;
}

}  // namespace

at::Tensor StackedCall::run(std::initializer_list<Replacement> replaced) const {
  torch::jit::Stack stack;
  stack.reserve(arguments.size());
  for (size_t place = 0; place < arguments.size(); ++place) {
    const Stacked& tensor = tensors[place];
    const at::Tensor& value = tensor.varies() ? tensor.aligned(dims()) : tensor.shared;
    stack.push_back(value.defined() ? value : arguments[place]);
  }
  for (const auto& [place, value] : replaced) {
    stack[place] = value;
  }
  op.callBoxed(stack);
  return std::move(stack.back()).toTensor();
}

bool StackedCall::has_one_dtype() const {
  std::optional<at::ScalarType> first;
  for (const Stacked& tensor : tensors) {
    const bool is_number =
        tensor.shared.defined() && tensor.shared.unsafeGetTensorImpl()->is_wrapped_number();
    if (tensor.defined() && !is_number) {
      first = first.value_or(tensor.dtype());
      if (tensor.dtype() != first) {
        return false;
      }
    }
  }
  return first && at::isFloatingType(*first);
}

int64_t StackedCall::dims() const {
  int64_t most = 0;
  for (const Stacked& tensor : tensors) {
    most = tensor.defined() ? std::max(most, tensor.dim()) : most;
  }
  return most;
}

StackedRule stacked_rule_for(const c10::OperatorHandle& op, const OperatorFacts& facts,
                             const Stacking& stacking) {
  // For a single member, LibTorch's own rules repeat nothing, and but for attention hold less
  // memory.
  if (stacking.level == 0 && facts.kind != OperatorFacts::Kind::kAttention) {
    return nullptr;
  }
  if (!stacking.dual && facts.is_entrywise) {
    return stacked::entrywise_values;
  }
  static const StackedRules for_tangents = make_stacked_rules(/*dual=*/true);
  static const StackedRules for_values = make_stacked_rules(/*dual=*/false);
  const StackedRules& rules = stacking.dual ? for_tangents : for_values;
  const auto found = rules.find(op);
  return found == rules.end() ? nullptr : found->second;
}

std::optional<Stacked> run_stacked(StackedRule rule, const c10::OperatorHandle& op,
                                   std::span<const c10::IValue> arguments,
                                   const Stacking& stacking) {
  StackedCall call{.op = op, .arguments = arguments, .tensors = {}, .stacking = stacking};
  for (const auto& argument : arguments) {
    auto tensor = holds_tensor(argument) ? stacking.open(argument.toTensor()) : Stacked{};
    if (!tensor || (tensor->defined() && argument.toTensor().numel() == 0)) {
      return std::nullopt;
    }
    call.tensors.push_back(*std::move(tensor));
  }
  const PlainOperators plainly;
  const auto result = rule(call);
  // Autocast may have given the value another dtype than its tangents.
  return result && result->shared.defined() ? result->to(result->dtype()) : result;
}

}  // namespace fwdgrad::detail
