// The rules for operators that work entry by entry.
#include <ATen/ops/ones_like.h>

#include <algorithm>

#include "fwdgrad/operators/invocation.h"
#include "fwdgrad/run/stacked_formulas.h"

namespace fwdgrad::detail::stacked {
namespace {

/// A tangent that an operator broadcasts must come out as large as the value.
Stacked dual_of(const StackedCall& call, at::Tensor value, const at::Tensor& tangents) {
  const bool whole = tangents.sizes().slice(1) == value.sizes();
  auto each = whole ? tangents : call.stacking.repeated(tangents, value.sizes());
  return {.shared = std::move(value), .each = std::move(each)};
}

bool only_first_is_dual(const StackedCall& call) {
  return call.has_one_dtype() && !call.tensors[0].is_constant() &&
         (call.tensors.size() == 1 || call.tensors[1].is_constant());
}

}  // namespace

std::optional<Stacked> entrywise_values(const StackedCall& call) {
  if (!call.has_one_dtype()) {
    return std::nullopt;
  }
  auto result = call.run();
  return std::ranges::any_of(call.tensors, &Stacked::varies) ? Stacked{.each = std::move(result)}
                                                             : Stacked{.shared = std::move(result)};
}

std::optional<Stacked> sum_tangents(const StackedCall& call) {
  if (!call.has_one_dtype()) {
    return std::nullopt;
  }
  const Stacked& left = call.tensors[0];
  const Stacked& right = call.tensors[1];
  const auto value = call.run();
  const int64_t dims = value.dim();
  if (right.is_constant()) {
    return Stacked{.shared = value,
                   .each = left.is_constant()
                               ? at::Tensor()
                               : call.stacking.repeated(left.aligned(dims), value.sizes())};
  }
  const auto first = left.is_constant() ? value.new_zeros({}) : left.aligned(dims);
  return dual_of(call, value, call.run({{0, first}, {1, right.aligned(dims)}}));
}

std::optional<Stacked> product_tangents(const StackedCall& call) {
  if (!call.has_one_dtype()) {
    return std::nullopt;
  }
  const Stacked& left = call.tensors[0];
  const Stacked& right = call.tensors[1];
  const auto value = call.run();
  if (left.is_constant()) {
    return right.is_constant() ? Stacked{.shared = value}
                               : dual_of(call, value, right.aligned(value.dim()).mul(left.shared));
  }
  const auto tangents = left.aligned(value.dim()).mul(right.shared);
  return dual_of(
      call, value,
      right.is_constant() ? tangents : tangents.addcmul_(right.aligned(value.dim()), left.shared));
}

std::optional<Stacked> linear_tangents(const StackedCall& call) {
  if (!only_first_is_dual(call)) {
    return std::nullopt;
  }
  const auto value = call.run();
  return dual_of(call, value, call.run({{0, call.tensors[0].aligned(value.dim())}}));
}

// LibTorch's own forward-mode rule gives the derivative, once, as the slope along a tangent of
// ones.
std::optional<Stacked> smooth_tangents(const StackedCall& call) {
  if (!only_first_is_dual(call)) {
    return std::nullopt;
  }
  const Stacked& input = call.tensors[0];
  const auto copy = input.shared.clone();
  const auto result = call.run({{0, with_tangent(copy, at::ones_like(copy))}});
  return Stacked{.shared = result.variable_data(),
                 .each = input.each.mul(result._fw_grad(kOnlyDualLevel))};
}

// Below an exponent of 1 the derivative can be infinite, which tangent_rules.h deals with.
std::optional<Stacked> power_tangents(const StackedCall& call) {
  const auto exponent = call.arguments[1].toScalar();
  return !exponent.isComplex() && exponent.toDouble() >= 1 ? smooth_tangents(call) : std::nullopt;
}

}  // namespace fwdgrad::detail::stacked
