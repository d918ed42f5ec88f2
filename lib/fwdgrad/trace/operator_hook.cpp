#include "fwdgrad/trace/operator_hook.h"

#include <torch/csrc/jit/python/update_graph_executor_opt.h>
#include <torch/library.h>

#include <atomic>

#include "fwdgrad/operators/plain_operators.h"
#include "fwdgrad/operators/unwrapped.h"
#include "fwdgrad/runtime/process_switches.h"

namespace fwdgrad::detail {
namespace {

thread_local OperatorHook* latest_hook = nullptr;
/// The number of hooks, on all threads, that perturb parameters.
std::atomic<int> perturbing_hooks = 0;

void call_hook(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (latest_hook != nullptr) {
    latest_hook->call(op, stack);
    return;
  }
  // A thread that LibTorch forks inherits the dispatch key, but not the hook.
  TORCH_CHECK(perturbing_hooks == 0, "fwdgrad: the loss must run on the thread that asks for it.");
  const c10::impl::ExcludeDispatchKeyGuard inside(kHookKey);
  op.callBoxed(stack);
}

TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericMode, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&call_hook>());
}

}  // namespace

OperatorHook::OperatorHook(const WeightMemory* perturbed, bool alone)
    : perturbed_(perturbed),
      alone_(alone),
      outer_(latest_hook),
      dispatch_(c10::DispatchKeySet{kHookKey, kPlainOperatorsKey}),
      optimised_graphs_(torch::jit::getGraphExecutorOptimize()) {
  TORCH_CHECK_VALUE(!alone || outer_ == nullptr, kByRows,
                    "it cannot start inside another, or inside a closure.");
  torch::jit::setGraphExecutorOptimize(false);
  latest_hook = this;
  perturbing_hooks += perturbed_ != nullptr ? 1 : 0;
}

OperatorHook::~OperatorHook() {
  perturbing_hooks -= perturbed_ != nullptr ? 1 : 0;
  latest_hook = outer_;
  torch::jit::setGraphExecutorOptimize(optimised_graphs_);
}

void OperatorHook::call_in_parts(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const UnfusedKernels unfused;
  if (op.schema().overload_name() == "data") {
    // A packed sequence's batch sizes are read through a pointer, which a wrapper does not have.
    auto& sizes = std::span(*stack).last(op.schema().arguments().size())[1];
    sizes = Unwrapped(sizes.toTensor()).value;
  }
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
}

void OperatorHook::refuse_nesting(at::TensorList parameters, const Model& model) {
  for (const OperatorHook* hook = latest_hook; hook != nullptr; hook = hook->outer_) {
    TORCH_CHECK_VALUE(!hook->alone_, kByRows,
                      "no estimator or candidate can be used inside it. Leave it first.");
    for (const auto& parameter : parameters) {
      TORCH_CHECK_VALUE(hook->perturbed_ == nullptr || !hook->perturbed_->place_of(parameter),
                        "fwdgrad::Estimator: the closure starts another estimate for ",
                        model.name_of(parameter), ", which is already being perturbed.");
    }
  }
}

}  // namespace fwdgrad::detail
