// Private LibTorch API. C++ modules have no counterpart of Python's functional_call, so this takes
// a dispatch key that LibTorch reserves for tests and that runs before functorch's own.
#include "fwdgrad/backends/torch/interposer.h"

#include <ATen/SequenceNumber.h>
#include <ATen/autocast_mode.h>
#include <ATen/functorch/DynamicLayer.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/function.h>
#include <torch/library.h>

#include <algorithm>
#include <atomic>
#include <stdexcept>
#include <utility>

#include "fwdgrad/backends/torch/invocation.h"
#include "fwdgrad/backends/torch/plain_operators.h"
#include "fwdgrad/backends/torch/process_switches.h"
#include "fwdgrad/backends/torch/tangent_rules.h"

namespace fwdgrad::detail {
namespace {

constexpr auto kKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

thread_local Interposer* active = nullptr;
/// The interposers, on all threads, that must see every operator of their closure.
std::atomic<int> watchful = 0;

/// `equal` has no batching rule, and attention asks it whether its query is its key. It is answered
/// here if the arguments differ between members, and all members give the same answer.
void call_equal(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = std::span(*stack).last(2);
  const at::Tensor left = arguments[0].toTensor();
  const at::Tensor right = arguments[1].toTensor();
  if (Unwrapped(left).members || Unwrapped(right).members) {
    const auto answers =
        left.sizes() == right.sizes() ? Unwrapped(left.eq(right).all()).value : at::Tensor();
    const bool all = answers.defined() && answers.all().item<bool>();
    if (all || !answers.defined() || !answers.any().item<bool>()) {
      torch::jit::drop(*stack, 2);
      stack->emplace_back(all);
      return;
    }
  }
  op.callBoxed(stack);
}

/// Answers as if the operator had run. One that writes returns what it wrote to.
void leave_out(const c10::FunctionSchema& schema, const OperatorFacts& facts,
               torch::jit::Stack* stack) {
  const auto arguments = torch::jit::pop(*stack, schema.arguments().size());
  for (size_t i = 0; i < schema.returns().size(); ++i) {
    stack->push_back(arguments[facts.written.at(i)]);
  }
}

/// A view shares the tangent of its base, even if it was made while tangents were off.
void drop_tangents(std::span<c10::IValue> views) {
  const c10::AutoFwGradMode tangents(true);
  for (auto& value : views) {
    replace_each_tensor(
        value, [](const at::Tensor& view) { return has_tangent(view) ? view.detach() : view; });
  }
}

/// Whether the operator is part of a backward pass through a node numbered `first_node` or later.
/// Its arguments may then be views that an operator of the closure made inside itself.
bool saved_since(uint64_t first_node) {
  const auto node = torch::autograd::get_current_node();
  return node && node->sequence_nr() >= first_node;
}

void interpose(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (active != nullptr) {
    active->call(op, stack);
    return;
  }
  // A thread that LibTorch forks inherits the dispatch key, but not the stand-ins.
  TORCH_CHECK(watchful == 0, "fwdgrad: the loss must run on the thread that asks for it.");
  const c10::impl::ExcludeDispatchKeyGuard inside(kKey);
  op.callBoxed(stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericMode, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&interpose>());
}

Interposer::Interposer(StepState& step, const WritePolicy& policy, Runs runs)
    : step_(step),
      writes_(policy, step.weights, step.provenance),
      lets_weights_change_(policy.weights_journal != nullptr),
      script_(runs == Runs::kAny ? std::make_optional<ScriptCheck>() : std::nullopt),
      hides_graph_(!at::GradMode::is_enabled() && !step.model.loss_needs_graph),
      own_transforms_(at::functorch::getDynamicLayerStack().size()),
      first_node_(at::sequence_number::peek()),
      outer_(std::exchange(active, this)),
      dispatch_(c10::DispatchKeySet{kKey, kPlainOperatorsKey}) {
  watchful += script_ ? 1 : 0;
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  step.provenance.start_run();
  step.random_order.start_run();
}

Interposer::~Interposer() {
  watchful -= script_ ? 1 : 0;
  c10::AutogradState::get_tls_state().set_multithreading_enabled(had_autograd_threads_);
  active = outer_;
}

void Interposer::refuse_nesting(at::TensorList parameters) {
  for (const Interposer* run = active; run != nullptr; run = run->outer_) {
    for (const auto& parameter : parameters) {
      TORCH_CHECK_VALUE(!run->script_ || !run->step_.weights.place_of(parameter),
                        "fwdgrad::Estimator: the closure starts another estimate for ",
                        run->step_.model.name_of(parameter), ", which is already being perturbed.");
    }
  }
}

void Interposer::probe(const at::Tensor& tensor, std::function<at::Tensor()> stand_in) {
  probed_[tensor.unsafeGetTensorImpl()] = std::move(stand_in);
  if (step_.weights.place_of(tensor)) {
    writes_.note_probed_parameter();
  }
}

void Interposer::probe_view(const at::Tensor& view, std::function<at::Tensor()> stand_in) {
  if (!probed_.contains(view.unsafeGetTensorImpl())) {
    probed_views_.push_back(view);
    probe(view, std::move(stand_in));
  }
}

void Interposer::note_outcome_in(Journal& outcome) {
  const c10::impl::ExcludeDispatchKeyGuard plainly(kTransformKeys.add(kKey));
  writes_.note_outcome_in(outcome);
}

at::Tensor Interposer::resolve(const at::Tensor& tensor) const {
  const auto found = probed_.find(tensor.unsafeGetTensorImpl());
  return found == probed_.end() ? tensor : found->second();
}

void Interposer::call(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  using enum OperatorFacts::Kind;
  const auto& schema = op.schema();
  const OperatorFacts& facts = step_.operators.try_emplace(&schema, op).first->second;
  const bool constant = step_.model.honours_no_grad && hides_graph_ && !in_fused_operator_ &&
                        !at::GradMode::is_enabled();
  const at::AutoGradMode recording(records_graph());
  std::optional<FullPrecisionKernels> full_precision;
  if (step_.needs_full_precision && !facts.is_entrywise && !facts.is_view) {
    full_precision.emplace();
  }
  if (facts.kind == kFused && script_ && opens_fused_operators) {
    const UnfusedKernels unfused;
    const auto close = c10::make_scope_exit([this] { in_fused_operator_ = false; });
    in_fused_operator_ = true;
    op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
    return;
  }

  const c10::impl::ExcludeDispatchKeyGuard inside(kKey);
  // Autocast's cache would go on serving a weight's first cast after the weight had changed.
  const auto restore_cache = c10::make_scope_exit([on = at::autocast::is_autocast_cache_enabled()] {
    at::autocast::set_autocast_cache_enabled(on);
  });
  at::autocast::set_autocast_cache_enabled(false);
  if (script_) {
    script_->refuse_optimised_graph();
  }

  const auto arguments = std::span(*stack).last(schema.arguments().size());
  if (facts.kind == kBeforeSetData) {
    prepare_set_data(arguments[0].toTensor(), arguments[1].toTensor());
    const c10::impl::ExcludeDispatchKeyGuard plainly(kTransformKeys);
    op.callBoxed(stack);
    return;
  }
  std::vector<c10::IValue> given;
  if (!taps.empty() || facts.kind == kEmbedding) {
    given.assign(arguments.begin(), arguments.end());
  }
  const auto admission = writes_.admit(facts, arguments);
  if (admission == WriteGuard::Admission::kLeftOut) {
    leave_out(schema, facts, stack);
    return;
  }
  // Backprop takes its gradient at a weight's new value, so a write must not change the tangent.
  const c10::AutoFwGradMode tangents(admission == WriteGuard::Admission::kOrdinary && !constant &&
                                     c10::AutogradState::get_tls_state().get_fw_grad_mode());
  const auto spared =
      shortcuts != nullptr ? shortcuts->spared_argument(facts, arguments) : std::nullopt;
  inputs_.clear();
  for (size_t place = 0; place < arguments.size(); ++place) {
    substitute(facts, arguments, place, place == spared);
  }
  if (shortcuts == nullptr || !shortcuts->answer(op, facts, stack, spared)) {
    if (spared) {
      substitute(facts, arguments, *spared, /*spared=*/false);
    }
    run_operator(op, facts, stack, given.empty() ? c10::IValue() : given.front());
  }

  const auto results = std::span(*stack).last(schema.returns().size());
  if (constant && facts.is_view) {
    drop_tangents(results);
  }
  for (Tap* tap : taps) {
    tap->see({.name = facts.name,
              .facts = facts,
              .arguments = given,
              .results = results,
              .interposer = *this});
  }
  note_results(results);
}

void Interposer::run_operator(const c10::OperatorHandle& op, const OperatorFacts& facts,
                              torch::jit::Stack* stack, const c10::IValue& first) {
  using enum OperatorFacts::Kind;
  std::optional<UnfusedKernels> unfused;
  if (facts.kind == kFused && script_) {
    unfused.emplace();
  }
  if ((facts.kind == kRandomEntries || facts.kind == kRandomFill) && script_ &&
      !in_fused_operator_) {
    step_.random_order.call(op, facts, stack);
  } else if (facts.kind == kEmbedding) {
    const auto place = step_.weights.place_of(first.toTensor());
    const bool perturbed = place && (!lets_weights_change_ || !script_);
    call_embedding(op, stack, perturbed ? step_.weights.unperturbed(*place) : at::Tensor());
  } else if (facts.kind == kEqual) {
    call_equal(op, stack);
  } else {
    call_with_right_tangents(op, stack);
  }
}

bool Interposer::records_graph() const {
  // Python's torch.func.grad would take a missing graph for a gradient of zero.
  const bool differentiates = std::ranges::any_of(
      at::functorch::getDynamicLayerStack(),
      [](const auto& layer) { return layer.key() == at::functorch::TransformType::Grad; });
  TORCH_CHECK(!differentiates || own_transforms_ == 0, "the loss takes a gradient with torch.func");
  return at::GradMode::is_enabled() && (!hides_graph_ || differentiates);
}

const at::Tensor* Interposer::behind_data(const at::Tensor& tensor) const {
  if (const auto place = step_.weights.whose_data(tensor)) {
    return &step_.weights.parameter(*place);
  }
  if (probed_views_.empty() || !step_.weights.owner_of(tensor)) {
    return nullptr;
  }
  const auto found = std::ranges::find_if(
      probed_views_, [&](const at::Tensor& view) { return is_data_of(tensor, view); });
  return found == probed_views_.end() ? nullptr : &*found;
}

void Interposer::refuse_wrapped_parameter(const at::Tensor& given) const {
  const at::Tensor& inner = innermost(given);
  if (inner.is_same(given)) {
    return;
  }
  const WeightMemory& weights = step_.weights;
  const at::Tensor* behind = behind_data(inner);
  const at::Tensor& wrapped = behind != nullptr ? *behind : inner;
  auto place = weights.place_of(wrapped);
  place = place ? place : weights.viewed_by(wrapped);
  // A loop over the members has no stand-ins, and so can go on.
  TORCH_CHECK(!place || !probed_.contains(wrapped.unsafeGetTensorImpl()),
              "fwdgrad: the loss passes ",
              step_.model.name_of(weights.parameter(place.value_or(0))),
              " itself to a transform of torch.func. Pass its clone().");
}

void Interposer::substitute(const OperatorFacts& facts, std::span<c10::IValue> arguments,
                            size_t place, bool spared) {
  const bool for_values = !facts.is_view && (place > 0 || !facts.overwrites(arguments));
  const bool looks_up = facts.kind == OperatorFacts::Kind::kEmbedding && place == 0;
  replace_each_tensor(arguments[place], [&](const at::Tensor& given) {
    if (const auto parameter = step_.weights.place_of(given)) {
      step_.padding.note_read(*parameter, looks_up ? arguments[2].toInt() : -1);
    }
    auto tensor = spared ? given : argument_for(given, for_values);
    const Unwrapped plain(tensor);
    step_.provenance.note_read(plain);
    inputs_.push_back(plain.memory());
    return tensor;
  });
}

at::Tensor Interposer::argument_for(const at::Tensor& given, bool for_values) {
  const WeightMemory& weights = step_.weights;
  const auto noted_stand_in = [&](size_t place) {
    auto stand_in = resolve(given);
    writes_.note_stand_in(place, stand_in);
    return stand_in;
  };
  if (const auto place = weights.place_of(given)) {
    return noted_stand_in(*place);
  }
  if (const at::Tensor* behind = behind_data(given)) {
    // Backprop trains nothing through data(), so this read leaves a padding row as it is.
    return resolve(*behind).detach();
  }
  refuse_wrapped_parameter(given);
  const auto place = weights.viewed_by(given);
  if (place && probed_.contains(given.unsafeGetTensorImpl())) {
    return noted_stand_in(*place);
  }
  if (place && !own_views_.contains(given.unsafeGetTensorImpl()) && !saved_since(first_node_)) {
    // In a loop over the members of FG, LibTorch gives a view its share of the parameter's tangent.
    const at::Tensor& parameter = weights.parameter(*place);
    if (!step_.allows_dual_views || !has_tangent(parameter) || !given.is_alias_of(parameter) ||
        parameter.is_view()) {
      // Not a c10::Error, since a loop over the members of ES would miss the view as well.
      throw std::invalid_argument(c10::str(
          "fwdgrad::Estimator: the loss uses a view of ", step_.model.name_of(parameter),
          " that was made outside the closure, and so cannot be probed. Make the view, such as "
          "weight.t(), inside the closure."));
    }
    step_.padding.note_read(*place, -1);
  }
  return writes_.current(given, for_values);
}

void Interposer::prepare_set_data(const at::Tensor& target, const at::Tensor& source) {
  writes_.admit_set_data(target, source);
  if (!lets_weights_change_ && step_.weights.place_of(target)) {
    probed_.try_emplace(target.unsafeGetTensorImpl(), [before = target.alias()] { return before; });
  }
}

void Interposer::note_results(std::span<const c10::IValue> results) {
  for_each_tensor(results, [&](const at::Tensor& result) {
    const Unwrapped plain(result);
    if (plain.memory() != nullptr && std::ranges::find(inputs_, plain.memory()) == inputs_.end()) {
      step_.provenance.note_made(plain);
      return;
    }
    if (step_.weights.viewed_by(result)) {
      own_views_.insert(result.unsafeGetTensorImpl());
    }
    if (writes_.is_stand_in(plain) && !step_.weights.place_of(plain.value)) {
      step_.provenance.note_view(plain);
    }
  });
}

}  // namespace fwdgrad::detail
