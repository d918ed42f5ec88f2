#include "fwdgrad/backends/tuned/tuned_pass.h"

#include <ATen/ExpandUtils.h>

#include "fwdgrad/backends/tuned/stacked_rules.h"

namespace fwdgrad::detail {
namespace {

/// Whether LibTorch would take a `bias` of these sizes. A convolution's is one value a channel.
bool bias_fits(const Layer& layer, at::IntArrayRef bias, at::IntArrayRef output) {
  return layer.kind == Layer::Kind::kConvolution ? bias == output.slice(1, 1)
                                                 : at::is_expandable_to(bias, output);
}

}  // namespace

TunedPass::TunedPass(Interposer& interposer, const Stacking& stacking, CleanProducts& clean,
                     OffsetNoise noise)
    : interposer_(interposer),
      stacking_(stacking),
      clean_(clean),
      noise_(std::move(noise)),
      views_(noise_.offsets != nullptr ? noise_.parameters : at::TensorList()),
      uses_(noise_.parameters.size()) {
  interposer.shortcuts = this;
  clean.start_run();
}

std::string TunedPass::reader() const { return current_ != nullptr ? current_->name : "data()"; }

std::optional<size_t> TunedPass::spared_argument(const OperatorFacts& facts,
                                                 std::span<const c10::IValue> arguments) {
  current_ = &facts;
  call_ = LayerCall::of(facts, arguments, views_);
  if (noise_.offsets == nullptr) {
    return std::nullopt;
  }
  if (call_) {
    const bool spares = call_->part && call_->layer.window.groups == 1 &&
                        noise_.offsets->covers(call_->part->place);
    return spares ? std::optional(call_->weight) : std::nullopt;
  }
  const auto place = (facts.rearranges || facts.writes_shapes) && holds_tensor(arguments[0])
                         ? views_.place_of(arguments[0].toTensor())
                         : std::nullopt;
  if (!place) {
    return std::nullopt;
  }
  // The change would reach only the view's stand-in, and so be lost.
  TORCH_CHECK(facts.rearranges || arguments[0].toTensor().is_same(noise_.parameters[*place]),
              "fwdgrad: the loss changes the shape of a weight's view in place, with ", facts.name,
              ". Use the operator that returns a new view.");
  return facts.rearranges && noise_.offsets->covers(*place) ? std::optional<size_t>(0)
                                                            : std::nullopt;
}

bool TunedPass::answer(const c10::OperatorHandle& op, const OperatorFacts& facts,
                       torch::jit::Stack* stack, std::optional<size_t> spared) {
  const StackedRule rule = call_ || spared ? nullptr : stacked_rule_for(op, facts, stacking_);
  if ((!call_ && !spared && rule == nullptr) ||
      !stacking_.may_answer(noise_.parameters.front().device())) {
    return false;
  }
  if (spared && !call_) {
    return answer_view(op, stack);
  }
  const auto arguments = std::span(*stack).last(op.schema().arguments().size());
  const auto result = call_ ? run_layer(*call_, arguments, spared.has_value())
                            : run_stacked(rule, op, arguments, stacking_);
  if (result) {
    auto closed = stacking_.close(*result);
    torch::jit::drop(*stack, arguments.size());
    stack->emplace_back(std::move(closed));
  }
  return result.has_value();
}

bool TunedPass::answer_view(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = std::span(*stack).last(op.schema().arguments().size());
  const auto place = views_.place_of(arguments[0].toTensor());
  TORCH_INTERNAL_ASSERT(place);
  bool plain = true;
  for_each_tensor(arguments, [&](const at::Tensor& tensor) { plain &= is_ordinary(tensor); });
  if (!plain) {
    return false;
  }
  torch::jit::Stack results(arguments.begin(), arguments.end());
  {
    const PlainOperators plainly;
    op.callBoxed(results);
  }
  if (!views_.follow(results, *place)) {
    return false;
  }
  const at::Tensor& parameter = noise_.parameters[*place];
  for_each_tensor(results, [&](const at::Tensor& view) {
    if (!view.is_same(parameter)) {
      interposer_.probe(view, [&interposer = interposer_, &parameter, view] {
        return interposer.resolve(parameter).as_strided(view.sizes(), view.strides(),
                                                        view.storage_offset());
      });
    }
  });
  torch::jit::drop(*stack, arguments.size());
  stack->push_back(std::move(results[0]));
  return true;
}

std::optional<Stacked> TunedPass::run_layer(const LayerCall& call,
                                            std::span<const c10::IValue> arguments,
                                            bool with_offsets) {
  const Layer& layer = call.layer;
  const auto input = stacking_.open(arguments[call.input].toTensor());
  const auto weight = stacking_.open(arguments[call.weight].toTensor());
  const auto bias = call.bias ? stacking_.open(arguments[*call.bias].toTensor()) : Stacked{};
  if (!input || !weight || !bias || weight->varies() || weight->shared.element_size() < 4) {
    return std::nullopt;
  }
  const bool looks_up = layer.kind == Layer::Kind::kLookup;
  const bool dense_tangent = !weight->is_constant();
  if ((looks_up ? !with_offsets : input->dtype() != weight->dtype()) ||
      (bias->defined() && bias->dtype() != weight->dtype()) ||
      (dense_tangent && layer.window.groups > 1)) {
    return std::nullopt;
  }

  const PlainOperators plainly;
  const auto matrix = call.transposed ? weight->shared.t() : weight->shared;
  Stacked output;
  if (!input->varies()) {
    output.shared = clean_.apply(layer, input->shared, matrix);
  }
  if (!input->is_constant()) {
    output.each = layer.apply(input->each, matrix).contiguous();
  }
  if (bias->defined() && !bias_fits(layer, bias->sizes(), output.sizes())) {
    return std::nullopt;
  }
  if (dense_tangent) {
    const auto tangents = call.transposed ? weight->each.mT() : weight->each.flatten(2);
    const auto change = layer.apply_each(*input, tangents);
    output.each = output.is_constant() ? change.contiguous() : output.each.add_(change);
  }
  if (with_offsets && call.part) {
    set_members_apart(output);
    const size_t place = call.part->place;
    noise_.offsets->add({.layer = layer,
                         .part = *call.part,
                         .number = uses_[place]++,
                         .input = *input,
                         .noise = noise_.drawn(place),
                         .scale = noise_.scale},
                        output.each);
  }
  if (bias->defined()) {
    add_bias(output, *bias, layer);
  }
  return output;
}

void TunedPass::set_members_apart(Stacked& output) const {
  if (!output.is_constant()) {
    return;
  }
  if (stacking_.dual) {
    output.each = stacking_.empty_for(output.shared, output.sizes()).zero_();
  } else if (stacking_.members == 1) {
    output = {.each = output.shared.contiguous().unsqueeze(0)};
  } else {
    output = {.each = stacking_.repeated(output.shared, output.sizes())};
  }
}

void TunedPass::add_bias(Stacked& output, Stacked bias, const Layer& layer) const {
  for (at::Tensor* values : {&bias.shared, &bias.each}) {
    for (size_t axis = 0; values->defined() && axis < layer.window.size.size(); ++axis) {
      *values = values->unsqueeze(-1);
    }
  }
  if (bias.shared.defined()) {
    (output.varies() ? output.each : output.shared).add_(bias.shared);
  }
  if (!bias.is_constant()) {
    set_members_apart(output);
    output.each.add_(bias.aligned(output.dim()));
  }
}

}  // namespace fwdgrad::detail
