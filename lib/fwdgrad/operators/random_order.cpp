#include "fwdgrad/operators/random_order.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <functional>
#include <numeric>

#include "fwdgrad/operators/tangent_rules.h"
#include "fwdgrad/operators/unwrapped.h"

namespace fwdgrad::detail {
namespace {

/// Returns the places of `values` in the order that `before` sorts them into.
template <typename Before>
std::vector<int64_t> sorted_places(const std::vector<int64_t>& values, Before before) {
  std::vector<int64_t> places(values.size());
  std::iota(places.begin(), places.end(), 0);
  std::ranges::stable_sort(places, before, [&](int64_t place) { return values[place]; });
  return places;
}

}  // namespace

void RandomOrder::call(const c10::OperatorHandle& op, const OperatorFacts& facts,
                       torch::jit::Stack* stack) {
  const auto& schema = op.schema().arguments();
  const auto arguments = std::span(*stack).last(schema.size());
  const at::Tensor input = arguments[0].toTensor();
  const bool names_format = schema.back().name() == "memory_format" && !arguments.back().isNone();
  const bool is_off = schema.back().name() == "train" && !arguments.back().toBool();
  if (names_format || is_off || input.is_nested() || input.layout() != at::kStrided) {
    call_with_right_tangents(op, stack);
    return;
  }
  if (next_ == orders_.size()) {
    orders_.emplace_back();
  }
  auto& order = orders_[next_++];
  if (std::ssize(order) != input.dim()) {
    order = sorted_places(at::infer_dense_strides(input.sizes(), input.strides()), std::greater());
  }
  if (std::ranges::is_sorted(order) && input.is_contiguous()) {
    call_with_right_tangents(op, stack);
    return;
  }
  const auto back = sorted_places(order, std::less());
  const auto in_order = input.permute(order);
  at::Tensor result;
  if (facts.kind == OperatorFacts::Kind::kRandomFill) {
    // A plain tensor with the first run's strides gets exactly the numbers of a plain pass.
    const c10::impl::ExcludeDispatchKeyGuard plainly(kTransformKeys);
    arguments[0] = at::empty(in_order.sizes(), input.options()).permute(back);
    op.callBoxed(stack);
    result = stack->back().toTensor();
  } else {
    arguments[0] = in_order.contiguous();
    op.callBoxed(stack);
    result = stack->back().toTensor().permute(back);
  }
  // The copy belongs to a batched pass, and so the closure may write to it there.
  stack->back() = facts.written.empty() ? result.clone() : input.copy_(result);
}

}  // namespace fwdgrad::detail
