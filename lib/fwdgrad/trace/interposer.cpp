#include "fwdgrad/trace/interposer.h"

#include <ATen/SequenceNumber.h>
#include <ATen/autocast_mode.h>
#include <ATen/functorch/DynamicLayer.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "fwdgrad/operators/invocation.h"
#include "fwdgrad/operators/tangent_rules.h"
#include "fwdgrad/runtime/process_switches.h"
#include "fwdgrad/runtime/rounding.h"
#include "fwdgrad/trace/outside_graphs.h"

namespace fwdgrad::detail {
namespace {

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

void hide_transforms(bool hidden) {
  for (const auto key : kTransformKeys) {
    c10::impl::tls_set_dispatch_key_included(key, !hidden);
  }
  at::functorch::setSingleLevelAutogradFunctionAllowed(hidden);
}

/// Whether the fused kernels of a recurrent layer or of attention can serve this call. They have
/// no rule for a tangent, a batch or a second derivative, and draw dropout masks of their own.
bool may_be_fused(const OperatorFacts& facts, std::span<const c10::IValue> arguments) {
  bool has_tangents = false;
  for_each_tensor(arguments,
                  [&](const at::Tensor& tensor) { has_tangents |= has_tangent(tensor); });
  return !has_tangents && !at::functorch::maybeCurrentDynamicLayer() &&
         !at::GradMode::is_enabled() && !facts.draws(arguments);
}

}  // namespace

StepState::StepState(at::TensorList parameters, const Model& owner)
    : model(owner),
      weights(parameters),
      was_read(parameters.size()),
      random_replay(parameters.front().device()),
      first_node(at::sequence_number::peek()) {}

Interposer::Interposer(StepState& step, const WritePolicy& policy, Runs runs)
    : OperatorHook(runs == Runs::kAny ? &step.weights : nullptr),
      step_(step),
      writes_(policy, step.weights, step.provenance),
      lets_weights_change_(policy.weights_journal != nullptr),
      script_(runs == Runs::kAny ? std::make_optional<ScriptCheck>() : std::nullopt),
      hides_graph_(!at::GradMode::is_enabled() && !step.model.habits.needs_graph),
      own_transforms_(at::functorch::getDynamicLayerStack().size()),
      first_node_(at::sequence_number::peek()) {
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  step.provenance.start_run();
  step.random_order.start_run();
  step.random_replay.start_run();
  if (step.model.note_attributes) {
    policy.journal.note(step.model.note_attributes());
  }
  if (hides_transforms_) {
    hide_transforms(true);
  }
}

Interposer::~Interposer() {
  if (hides_transforms_) {
    hide_transforms(false);
  }
  c10::AutogradState::get_tls_state().set_multithreading_enabled(had_autograd_threads_);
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
  const c10::impl::ExcludeDispatchKeyGuard plainly(kTransformKeys.add(kHookKey));
  writes_.note_outcome_in(outcome);
}

at::Tensor Interposer::resolve(const at::Tensor& tensor) const {
  const auto found = probed_.find(tensor.unsafeGetTensorImpl());
  return found == probed_.end() ? tensor : found->second();
}

void Interposer::call(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::IncludeDispatchKeyGuard transforms(hides_transforms_ ? kTransformKeys
                                                                        : c10::DispatchKeySet());
  const OperatorFacts& facts = OperatorFacts::of(op);
  const auto arguments = std::span(*stack).last(op.schema().arguments().size());
  if (!in_fused_operator_) {
    has_gradients_on_ = at::GradMode::is_enabled();
    fingerprint_.note(facts, arguments);
  }
  if (!hides_graph_ && accumulates_into(step_.weights)) {
    // Not a c10::Error, since a loop over the members would do the same.
    throw std::invalid_argument(
        "fwdgrad::Estimator: the closure must only return the loss, and not call backward.");
  }
  const at::AutoGradMode recording(records_graph());
  // As in backprop, what the closure computes with gradients off is a constant.
  const c10::AutoFwGradMode tangents(has_gradients_on_ &&
                                     c10::AutogradState::get_tls_state().get_fw_grad_mode());
  std::optional<FullPrecisionKernels> full_precision;
  if (step_.needs_full_precision && !facts.is_entrywise && !facts.is_view) {
    full_precision.emplace();
  }
  const bool draws = facts.draws(arguments);
  if (opens_fused_operators &&
      (facts.kind == OperatorFacts::Kind::kRecurrent || (facts.is_fused() && draws))) {
    const auto close = c10::make_scope_exit([this] { in_fused_operator_ = false; });
    in_fused_operator_ = true;
    call_in_parts(op, stack);
  } else if (draws) {
    step_.random_replay.call([&] { call_whole(op, facts, stack); });
  } else {
    call_whole(op, facts, stack);
  }
}

void Interposer::call_whole(const c10::OperatorHandle& op, const OperatorFacts& facts,
                            torch::jit::Stack* stack) {
  using enum OperatorFacts::Kind;
  const auto& schema = op.schema();
  const c10::impl::ExcludeDispatchKeyGuard inside(kHookKey);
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
  const c10::AutoFwGradMode tangents(admission == WriteGuard::Admission::kOrdinary &&
                                     c10::AutogradState::get_tls_state().get_fw_grad_mode());
  const auto spared =
      shortcuts != nullptr ? shortcuts->spared_argument(facts, arguments) : std::nullopt;
  inputs_.clear();
  computed_earlier_.reset();
  for (size_t place = 0; place < arguments.size(); ++place) {
    substitute(facts, arguments, place, place == spared);
    if (facts.is_loss && step_.needs_full_precision) {
      replace_each_tensor(arguments[place], [](const at::Tensor& tensor) {
        return has_16_bits(tensor) ? tensor.to(at::kFloat) : tensor;
      });
    }
  }
  if (shortcuts == nullptr || !shortcuts->answer(op, facts, stack, spared)) {
    if (spared) {
      substitute(facts, arguments, *spared, /*spared=*/false);
    }
    run_operator(op, facts, stack, given.empty() ? c10::IValue() : given.front());
  }

  const auto results = std::span(*stack).last(schema.returns().size());
  refuse_earlier_values(facts, results);
  if (!has_gradients_on_ && facts.is_view) {
    drop_tangents(results);
  }
  for (Tap* tap : taps) {
    tap->see({.facts = facts, .arguments = given, .results = results, .interposer = *this});
  }
  note_results(results);
}

void Interposer::run_operator(const c10::OperatorHandle& op, const OperatorFacts& facts,
                              torch::jit::Stack* stack, const c10::IValue& first) {
  using enum OperatorFacts::Kind;
  std::optional<UnfusedKernels> unfused;
  if (facts.is_fused() && script_ &&
      !may_be_fused(facts, std::span(*stack).last(op.schema().arguments().size()))) {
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

void Interposer::refuse_earlier_values(const OperatorFacts& facts,
                                       std::span<const c10::IValue> results) {
  if (!computed_earlier_ || !has_gradients_on_ || facts.name == "aten::detach") {
    return;
  }
  const std::string& name = step_.model.name_of(step_.weights.parameter(*computed_earlier_));
  for_each_tensor(results, [&](const at::Tensor& result) {
    if (result.is_floating_point()) {
      // Not a c10::Error, since a loop over the members would miss the tensor as well.
      throw std::invalid_argument(c10::str(
          "fwdgrad::Estimator: the loss uses a tensor that was computed from ", name,
          " before the closure was called, so no perturbation can reach it. Compute the tensor "
          "inside the closure, or detach it if it is meant to be a constant."));
    }
  });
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
  replace_each_tensor(arguments[place], [&](const at::Tensor& given) {
    if (const auto parameter = step_.weights.place_of(given)) {
      step_.was_read[*parameter] = true;
      step_.padding.note_read(*parameter, facts, arguments, place);
    } else if (given.requires_grad() && !computed_earlier_ && !facts.ignores_values(place)) {
      computed_earlier_ = computed_earlier_from(given, step_.weights, step_.first_node);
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
    step_.was_read[weights.owner_of(given).value_or(0)] = true;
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
    if (!step_.allows_dual_views || probed_.contains(parameter.unsafeGetTensorImpl()) ||
        !given.is_alias_of(parameter) || parameter.is_view()) {
      // Not a c10::Error, since a loop over the members of ES would miss the view as well.
      throw std::invalid_argument(c10::str(
          "fwdgrad::Estimator: the loss uses a view of ", step_.model.name_of(parameter),
          " that was made outside the closure, and so cannot be probed. Make the view, such as "
          "weight.t(), inside the closure."));
    }
    step_.was_read[*place] = true;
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
