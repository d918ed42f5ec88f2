// Private LibTorch API: functorch's stack of transforms.
#include "fwdgrad/operators/tangent_rules.h"

#include <ATen/functorch/DynamicLayer.h>
#include <ATen/ops/broadcast_tensors.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "fwdgrad/operators/operator_facts.h"
#include "fwdgrad/operators/packed_sequences.h"
#include "fwdgrad/operators/tangent_formulas.h"
#include "fwdgrad/operators/unwrapped.h"

namespace fwdgrad::detail {
namespace {

using OperatorArguments = std::span<const c10::IValue>;

// When a rule is needed.

bool any_tangent(OperatorArguments arguments) {
  return std::ranges::any_of(arguments, has_tangent);
}

bool any_batched(OperatorArguments arguments) {
  return std::ranges::any_of(arguments, [](const c10::IValue& value) {
    return holds_tensor(value) && Unwrapped(value.toTensor()).members.has_value();
  });
}

bool any_probed(OperatorArguments arguments) {
  return any_tangent(arguments) || any_batched(arguments);
}

bool under_functorch(OperatorArguments /*arguments*/) {
  return at::functorch::maybeCurrentDynamicLayer().has_value();
}

bool tangent_or_functorch(OperatorArguments arguments) {
  return any_tangent(arguments) || under_functorch(arguments);
}

/// From an exponent of 1 up, a power's derivative at zero is finite.
bool is_steep_power(OperatorArguments arguments) {
  const auto exponent = arguments[1].toScalar();
  return !exponent.isComplex() && exponent.toDouble() < 1 && any_tangent(arguments);
}

bool is_scattered_product(OperatorArguments arguments) {
  return arguments[4].toStringView() == "prod" && any_tangent(arguments);
}

bool excepts_no_dimension(OperatorArguments arguments) {
  return arguments[2].toInt() == -1 && any_tangent(arguments);
}

bool is_dual_one_by_one(OperatorArguments arguments) {
  const auto& matrix = arguments[0].toTensor();
  return matrix.dim() >= 2 && matrix.size(-1) == 1 && matrix.size(-2) == 1 &&
         any_tangent(arguments);
}

bool is_probed_scalar(OperatorArguments arguments) {
  return arguments[0].toTensor().dim() == 0 && any_probed(arguments);
}

bool fills_with_probed_scalar(OperatorArguments arguments) {
  return is_probed_scalar(arguments.last(1));
}

bool needs_broadcast(OperatorArguments arguments) {
  return arguments[0].toTensor().sizes() != arguments[1].toTensor().sizes() &&
         any_probed(arguments);
}

bool tangent_or_broadcast(OperatorArguments arguments) {
  return any_tangent(arguments) ||
         (arguments[0].toTensor().numel() != arguments[1].toTensor().numel() &&
          any_batched(arguments));
}

bool has_dual_target(OperatorArguments arguments) { return has_tangent(arguments[1]); }

bool has_dual_factor_and_no_bias(OperatorArguments arguments) {
  return arguments[3].isNone() && any_tangent(arguments);
}

bool reduces_no_dimension(OperatorArguments arguments) {
  return arguments[1].isList() && arguments[1].toListRef().empty() && any_batched(arguments);
}

bool abbreviates_strides(OperatorArguments arguments) {
  return arguments[3].toListRef().size() == 1 && arguments[1].toTensor().dim() > 3 &&
         under_functorch(arguments);
}

// The rules that only rearrange a call. The others are in tangent_formulas.h.

/// Given a scalar, the batching rule takes the members' dimension for the tensor's own.
torch::jit::Stack run_on_a_vector(const Invocation& call) {
  return {call.with(0, call.tensor(0).unsqueeze(0)).result().squeeze(0)};
}

/// The batching rule can write every member's value to one shared tensor.
torch::jit::Stack fill_by_mask(const Invocation& call) {
  const auto& self = call.tensor(0);
  const auto mask = at::zeros(self.sizes(), self.options().dtype(at::kBool))
                        .index_fill(call.arguments[1].toInt(), call.tensor(2), true);
  return {at::where(mask, call.tensor(3).to(self.scalar_type()), self)};
}

/// These operators broadcast their first two arguments, but their rules do not.
torch::jit::Stack broadcast_first(const Invocation& call) {
  const auto both = at::broadcast_tensors({call.tensor(0), call.tensor(1)});
  return call.with(0, both[0]).with(1, both[1]).results();
}

/// The batching rule counts a convolution's dimensions by its strides, and so adds the bias along
/// the wrong one if a single stride stands for all.
torch::jit::Stack spell_out_window(const Invocation& call) {
  Invocation spelt = call;
  for (auto& argument : spelt.arguments) {
    if (argument.isIntList() && argument.toListRef().size() == 1) {
      argument = std::vector<int64_t>(call.tensor(1).dim() - 2, argument.toIntVector().front());
    }
  }
  return spelt.results();
}

/// LibTorch's tangent is a multiple of the determinant, and so is lost where that is zero.
torch::jit::Stack take_only_element(const Invocation& call) {
  return {call.tensor(0).sum({-2, -1})};
}

/// The error makes the estimator loop over the members, and becomes its `loop_reason`.
torch::jit::Stack refuse_to_batch(const Invocation& call) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, "LibTorch's batching rule for ", call.op.operator_name(),
                              " gives other results than one member at a time does");
}

torch::jit::Stack right_cross_entropy(const Invocation& call) {
  return any_tangent(call.arguments) ? formulas::binary_cross_entropy(call) : refuse_to_batch(call);
}

/// A norm of 16-bit inputs can give a float32 tangent: with float32 weights, as under autocast, or
/// from a GPU's kernel that keeps its statistics in float32.
torch::jit::Stack tangent_in_own_dtype(const Invocation& call) {
  const auto result = call.result();
  const auto [value, tangent] = at::_unpack_dual(result, kOnlyDualLevel);
  return {tangent.defined() && tangent.dtype() != value.dtype() ? with_tangent(value, tangent)
                                                                : result};
}

struct OperatorRule {
  bool (*applies)(OperatorArguments);
  torch::jit::Stack (*results)(const Invocation&);
};

std::unordered_map<c10::OperatorHandle, OperatorRule> make_operator_rules() {
  std::unordered_map<c10::OperatorHandle, OperatorRule> rules;
  // Names that this release of LibTorch lacks are passed over.
  const auto add_exactly = [&](OperatorRule rule, const std::vector<std::string>& names,
                               const char* suffix = "") {
    for (const auto& name : names) {
      if (const auto op = find_operator(name, suffix)) {
        rules.emplace(*op, rule);
      }
    }
  };
  // Also adds each in-place operator that has an overload of the same name.
  const auto add = [&](OperatorRule rule, const std::vector<std::string>& names) {
    add_exactly(rule, names);
    add_exactly(rule, names, "_");
  };

  const OperatorRule steep{.applies = any_tangent, .results = formulas::keep_zero_tangents};
  add(steep, {"sqrt", "rsqrt", "reciprocal", "hypot"});
  add(steep, {"acos", "arccos", "asin", "arcsin", "acosh", "arccosh", "atanh", "arctanh"});
  add(steep, {"log", "log2", "log10", "log1p", "special_log1p", "special_entr"});
  add(steep, {"logit", "special_logit", "erfinv", "special_erfinv", "special_ndtri"});
  add(steep, {"xlogy.Tensor", "xlogy.Scalar_Self", "special_xlogy", "special_xlog1py"});
  add(steep, {"pow.Tensor_Tensor", "pow_.Tensor"});
  add(steep, {"float_power.Tensor_Tensor", "float_power_.Tensor"});
  add({.applies = is_steep_power, .results = formulas::keep_zero_tangents},
      {"pow.Tensor_Scalar", "pow_.Scalar", "float_power.Tensor_Scalar", "float_power_.Scalar"});
  add({.applies = any_tangent, .results = formulas::atan2}, {"atan2", "arctan2"});
  add({.applies = tangent_or_broadcast, .results = right_cross_entropy}, {"binary_cross_entropy"});
  add({.applies = has_dual_target, .results = formulas::kl_div}, {"kl_div"});
  add({.applies = any_tangent, .results = formulas::logcumsumexp}, {"logcumsumexp"});
  add({.applies = any_tangent, .results = tangent_in_own_dtype},
      {"batch_norm", "instance_norm", "layer_norm", "group_norm", "rms_norm"});
  add({.applies = has_dual_factor_and_no_bias, .results = formulas::grouped_mm}, {"_grouped_mm"});
  add({.applies = any_tangent, .results = formulas::prelu}, {"prelu"});
  add({.applies = is_scattered_product, .results = formulas::scatter_product},
      {"scatter_reduce.two"});

  add({.applies = any_tangent, .results = formulas::hermitian_tangent},
      {"linalg_cholesky", "linalg_cholesky_ex", "linalg_eigh", "linalg_eigvalsh"});
  add({.applies = any_tangent, .results = formulas::cholesky}, {"cholesky"});
  add({.applies = any_tangent, .results = formulas::cholesky_inverse}, {"cholesky_inverse"});
  add({.applies = any_tangent, .results = formulas::triangular_solve}, {"triangular_solve"});
  add({.applies = is_dual_one_by_one, .results = take_only_element}, {"det", "linalg_det"});

  add({.applies = any_tangent, .results = formulas::whole_norm},
      {"norm.Scalar", "norm.ScalarOpt_dtype"});
  add({.applies = excepts_no_dimension, .results = formulas::whole_norm}, {"norm_except_dim"});
  add({.applies = any_probed, .results = formulas::weight_norm}, {"_weight_norm"});

  add({.applies = tangent_or_functorch, .results = pack_sequences}, {"_pack_padded_sequence"});
  add({.applies = tangent_or_functorch, .results = pad_sequences}, {"_pad_packed_sequence"});
  add({.applies = under_functorch, .results = recur_over_packed},
      {"lstm.data", "gru.data", "rnn_tanh.data", "rnn_relu.data"});

  add({.applies = is_probed_scalar, .results = run_on_a_vector}, {"roll"});
  add({.applies = fills_with_probed_scalar, .results = fill_by_mask}, {"index_fill.int_Tensor"});
  add({.applies = needs_broadcast, .results = broadcast_first},
      {"mse_loss", "huber_loss", "smooth_l1_loss", "normal.Tensor_Tensor"});
  add({.applies = abbreviates_strides, .results = spell_out_window},
      {"conv2d", "conv2d.padding", "conv3d", "conv3d.padding", "conv_transpose2d.input",
       "conv_transpose3d.input", "convolution"});
  add({.applies = reduces_no_dimension, .results = refuse_to_batch}, {"all.dims", "any.dims"});

  const OperatorRule looped{.applies = any_batched, .results = refuse_to_batch};
  add(looped, {"logspace.Tensor_Tensor", "logspace.Tensor_Scalar", "logspace.Scalar_Tensor"});
  // In a batch, these draw other random numbers for each member. Their in-place forms do not.
  add_exactly(looped, {"bernoulli.Tensor", "cauchy", "exponential", "geometric", "log_normal",
                       "normal_functional", "random", "random.from", "random.to", "uniform"});
  add_exactly(looped, {"rand_like.generator", "randn_like.generator", "randint_like.generator",
                       "randint_like.Tensor_generator", "randint_like.low_generator_dtype"});
  return rules;
}

bool holds_tangent(OperatorArguments values) {
  bool found = false;
  for_each_tensor(values, [&](const at::Tensor& tensor) { found |= has_tangent(tensor); });
  return found;
}

/// An operator from outside ATen, such as a quantised layer or one from `torch.library.custom_op`,
/// may have no forward-mode rule. Its results then have no tangent, and LibTorch says nothing.
void call_custom_operator(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const bool differentiated = c10::AutogradState::get_tls_state().get_fw_grad_mode() &&
                              holds_tangent(std::span(*stack).last(schema.arguments().size()));
  op.callBoxed(stack);
  const auto results = std::span(*stack).last(schema.returns().size());
  bool returns_floats = false;
  for_each_tensor(results,
                  [&](const at::Tensor& one) { returns_floats |= one.is_floating_point(); });
  TORCH_CHECK_NOT_IMPLEMENTED(!differentiated || !returns_floats || holds_tangent(results),
                              "the custom operator ", schema.name(), " drops its tangents. If it ",
                              "is meant to have no derivative, detach its inputs.");
}

}  // namespace

void call_with_right_tangents(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (!op.schema().name().starts_with("aten::")) {
    call_custom_operator(op, stack);
    return;
  }
  static const auto rules = make_operator_rules();
  const auto found = rules.find(op);
  if (found == rules.end() ||
      !found->second.applies(std::span(*stack).last(op.schema().arguments().size()))) {
    op.callBoxed(stack);
    return;
  }
  const Invocation call{.op = op,
                        .arguments = torch::jit::pop(*stack, op.schema().arguments().size())};
  auto results = found->second.results(call);
  if (call.in_place()) {
    results[0] = call.tensor(0).copy_(results[0].toTensor());
  }
  stack->insert(stack->end(), results.begin(), results.end());
}

}  // namespace fwdgrad::detail
