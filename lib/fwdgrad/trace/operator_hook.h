// Lets the library see and answer every LibTorch operator that a thread calls.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>

#include "fwdgrad/trace/model.h"
#include "fwdgrad/trace/weight_memory.h"

namespace fwdgrad::detail {

/// Private LibTorch API. C++ modules have no counterpart of Python's functional_call, so hooks take
/// a dispatch key that LibTorch reserves for tests and that runs before functorch's own. An
/// operator that is called while the key is excluded passes the hook by.
inline constexpr auto kHookKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

/// Opens the errors of members as rows.
inline constexpr const char* kByRows = "fwdgrad::Candidates::by_rows: ";

/// While a hook exists, its thread's operators go to the latest one.
class OperatorHook {
 public:
  OperatorHook(const OperatorHook&) = delete;
  OperatorHook& operator=(const OperatorHook&) = delete;
  virtual ~OperatorHook();

  /// Runs an operator. The dispatcher calls it.
  virtual void call(const c10::OperatorHandle& op, torch::jit::Stack* stack) = 0;

  /// Throws if a hook of this thread already perturbs any of `parameters`, or must be alone.
  static void refuse_nesting(at::TensorList parameters, const Model& model);

 protected:
  /// `perturbed` are the parameters that the hook must see every read of, and must outlive it. If
  /// there are any, threads that LibTorch forks are refused, since they would not have the hook.
  /// An inner hook hides its operators from the outer ones, so one that is `alone` allows neither.
  explicit OperatorHook(const WeightMemory* perturbed, bool alone = false);

  /// Runs a recurrent layer or attention as its plain operators, each of which comes to the hook.
  static void call_in_parts(const c10::OperatorHandle& op, torch::jit::Stack* stack);

 private:
  const WeightMemory* perturbed_;
  bool alone_;
  OperatorHook* outer_;
  c10::impl::IncludeDispatchKeyGuard dispatch_;
  /// An optimised graph of TorchScript would hide operators, and draw other dropout masks.
  bool optimised_graphs_;
};

}  // namespace fwdgrad::detail
