// Private LibTorch API. C++ modules have no counterpart of Python's functional_call, so this takes
// a dispatch key that LibTorch reserves for tests and that runs before functorch's own.
#include "fwdgrad/backends/torch/interposer.h"

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "fwdgrad/backends/torch/plain_operators.h"
#include "fwdgrad/backends/torch/unwrapped.h"

namespace fwdgrad::detail {
namespace {

constexpr auto kKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

thread_local Interposer* active = nullptr;

/// Operators whose fused kernels have no forward-mode or batching rule.
constexpr std::array<std::string_view, 5> kFusedOperators = {"aten::lstm", "aten::gru",
                                                             "aten::rnn_tanh", "aten::rnn_relu",
                                                             "aten::scaled_dot_product_attention"};

/// Turns those kernels off for as long as it lives. The switches are global to the process.
class UnfusedKernels {
 public:
  UnfusedKernels() { set({}); }
  ~UnfusedKernels() { set(before_); }
  UnfusedKernels(const UnfusedKernels&) = delete;
  UnfusedKernels& operator=(const UnfusedKernels&) = delete;

 private:
  struct Switches {
    bool mkldnn = false;
    bool cudnn = false;
    bool flash_attention = false;
    bool efficient_attention = false;
    bool cudnn_attention = false;
  };

  static Switches get() {
    const auto& context = at::globalContext();
    return {.mkldnn = context.userEnabledMkldnn(),
            .cudnn = context.userEnabledCuDNN(),
            .flash_attention = context.userEnabledFlashSDP(),
            .efficient_attention = context.userEnabledMemEfficientSDP(),
            .cudnn_attention = context.userEnabledCuDNNSDP()};
  }

  static void set(const Switches& switches) {
    auto& context = at::globalContext();
    context.setUserEnabledMkldnn(switches.mkldnn);
    context.setUserEnabledCuDNN(switches.cudnn);
    context.setSDPUseFlash(switches.flash_attention);
    context.setSDPUseMemEfficient(switches.efficient_attention);
    context.setSDPUseCuDNN(switches.cudnn_attention);
  }

  Switches before_ = get();
};

void substitute_arguments(std::span<c10::IValue> arguments) {
  for (auto& argument : arguments) {
    if (argument.isTensor()) {
      argument = active->resolve(argument.toTensor());
    } else if (argument.isTensorList()) {
      auto tensors = argument.toTensorVector();
      for (auto& tensor : tensors) {
        tensor = active->resolve(tensor);
      }
      argument = tensors;
    }
  }
}

/// In training, these operators only write their running statistics, and accept having none.
void hold_statistics(std::string_view name, std::span<c10::IValue> arguments) {
  constexpr size_t kMean = 3;
  constexpr size_t kVariance = 4;
  constexpr size_t kTraining = 5;
  if ((name == "aten::batch_norm" || name == "aten::instance_norm") &&
      arguments[kTraining].toBool() && arguments[kMean].isTensor() &&
      arguments[kMean].toTensor().defined()) {
    arguments[kMean] = arguments[kVariance] = c10::IValue();
    active->held_statistics = true;
  }
}

/// `equal` has no batching rule, and attention asks it whether its query is its key. Returns the
/// answer if the arguments differ between members, and all members give the same one.
std::optional<bool> equal_for_all_members(const at::Tensor& left, const at::Tensor& right) {
  if (!Unwrapped(left).members && !Unwrapped(right).members) {
    return std::nullopt;
  }
  if (left.sizes() != right.sizes()) {
    return false;
  }
  const auto answers = Unwrapped(left.eq(right).all()).value;
  const bool all = answers.all().item<bool>();
  return all == answers.any().item<bool>() ? std::optional(all) : std::nullopt;
}

void interpose(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  // A thread that LibTorch forks inherits the dispatch key, but not the stand-ins.
  TORCH_CHECK(active != nullptr, "fwdgrad: the loss must run on the thread that asks for it.");
  const auto& schema = op.schema();
  const std::string_view name = schema.name();
  std::optional<UnfusedKernels> unfused;
  if (std::ranges::find(kFusedOperators, name) != kFusedOperators.end()) {
    unfused.emplace();
    if (active->opens_fused_operators) {
      op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
      return;
    }
  }

  const c10::impl::ExcludeDispatchKeyGuard inside(kKey);
  active->script.refuse_optimised_graph();
  const auto arguments = std::span(*stack).last(schema.arguments().size());
  std::vector<c10::IValue> given;
  if (!active->taps.empty()) {
    given.assign(arguments.begin(), arguments.end());
  }
  substitute_arguments(arguments);
  hold_statistics(name, arguments);
  if (name == "aten::equal") {
    if (const auto same = equal_for_all_members(arguments[0].toTensor(), arguments[1].toTensor())) {
      torch::jit::drop(*stack, arguments.size());
      stack->emplace_back(*same);
      return;
    }
  }
  op.callBoxed(stack);
  for (Tap* tap : active->taps) {
    tap->see({.name = name,
              .arguments = given,
              .results = std::span(*stack).last(schema.returns().size()),
              .interposer = *active});
  }
}

}  // namespace

TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericMode, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&interpose>());
}

Interposer::Interposer()
    : outer_(std::exchange(active, this)),
      dispatch_(c10::DispatchKeySet{kKey, kPlainOperatorsKey}) {}

Interposer::~Interposer() { active = outer_; }

void Interposer::substitute(const at::Tensor& original, at::Tensor stand_in) {
  stand_ins_[original.unsafeGetTensorImpl()] = std::move(stand_in);
}

void Interposer::probe(const at::Tensor& parameter, std::function<at::Tensor()> stand_in) {
  probed_[parameter.unsafeGetTensorImpl()] = std::move(stand_in);
}

at::Tensor Interposer::resolve(const at::Tensor& tensor) const {
  if (const auto found = probed_.find(tensor.unsafeGetTensorImpl()); found != probed_.end()) {
    return found->second();
  }
  if (const auto found = stand_ins_.find(tensor.unsafeGetTensorImpl()); found != stand_ins_.end()) {
    return found->second;
  }
  // Not a c10::Error, since looping over the members would miss the view as well.
  if (tensor.defined() && tensor.is_view() &&
      probed_.contains(tensor._base().unsafeGetTensorImpl())) {
    throw std::invalid_argument(
        "fwdgrad::Estimator: the loss uses a view of a parameter that was made outside the "
        "closure, and so cannot be probed. Make the view, such as weight.t(), inside the closure.");
  }
  return tensor;
}

}  // namespace fwdgrad::detail
