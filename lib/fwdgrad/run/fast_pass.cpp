#include "fwdgrad/run/fast_pass.h"

#include <ATen/ExpandUtils.h>
#include <ATen/autocast_mode.h>
#include <c10/util/accumulate.h>

#include "fwdgrad/run/stacked_rules.h"

namespace fwdgrad::detail {
namespace {

/// So many logits stay in a CPU's cache.
constexpr int64_t kLogitsAtOnce = int64_t{1} << 19;

/// Answers a cross-entropy that gives a loss for each of many rows a few rows at a time, so that
/// their log-probabilities never exist all at once.
bool cross_entropy_in_parts(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = std::span(*stack).last(op.schema().arguments().size());
  const at::Tensor& logits = arguments[kLogits].toTensor();
  const at::Tensor& labels = arguments[kLabels].toTensor();
  if (!logits.is_cpu() || logits.dim() != 2 || logits.numel() <= kLogitsAtOnce ||
      labels.sizes() != logits.sizes().slice(0, 1) ||
      arguments[kReduction].toInt() != at::Reduction::None) {
    return false;
  }
  const int64_t rows = std::max<int64_t>(kLogitsAtOnce / logits.size(1), 1);
  std::vector<at::Tensor> losses;
  for (int64_t first = 0; first < logits.size(0); first += rows) {
    torch::jit::Stack part(arguments.begin(), arguments.end());
    part[kLogits] = logits.slice(0, first, first + rows);
    part[kLabels] = labels.slice(0, first, first + rows);
    op.callBoxed(part);
    losses.push_back(part[0].toTensor());
  }
  torch::jit::drop(*stack, arguments.size());
  stack->emplace_back(at::cat(losses));
  return true;
}

/// Returns the dtype to which autocast now converts an argument of a product or of attention.
at::ScalarType under_autocast(at::ScalarType dtype, at::Device device) {
  const bool converts = at::isFloatingType(dtype) && dtype != at::kDouble &&
                        at::autocast::is_autocast_enabled(device.type());
  return converts ? at::autocast::get_autocast_dtype(device.type()) : dtype;
}

/// Converts the arguments of attention or of the cross-entropy as autocast would. A batched pass
/// takes attention apart before autocast sees it.
void convert_as_autocast(const OperatorFacts& facts, std::span<c10::IValue> arguments) {
  for (auto& argument : arguments) {
    replace_each_tensor(argument, [&](const at::Tensor& tensor) {
      const auto dtype = tensor.scalar_type();
      if (facts.kind == OperatorFacts::Kind::kAttention) {
        return tensor.to(under_autocast(dtype, tensor.device()));
      }
      return tensor.is_floating_point() ? tensor.to(c10::promoteTypes(dtype, at::kFloat)) : tensor;
    });
  }
}

/// Whether LibTorch would take a `bias` of these sizes. A convolution's is one value a channel.
bool bias_fits(const Layer& layer, at::IntArrayRef bias, at::IntArrayRef output) {
  return layer.kind == Layer::Kind::kConvolution ? bias == output.slice(1, 1)
                                                 : at::is_expandable_to(bias, output);
}

/// Whether LibTorch's batching rule is the better way to apply each member's own `weight`.
bool is_left_to_libtorch(const Layer& layer, const Stacked& weight) {
  return weight.varies() &&
         (layer.kind == Layer::Kind::kConvolution || !has_large_products(weight.each));
}

}  // namespace

FastPass::FastPass(Interposer& interposer, const Stacking& stacking, const OffsetNoise& noise,
                   CleanProducts* clean)
    : interposer_(interposer),
      stacking_(stacking),
      clean_(clean),
      noise_(noise),
      has_offsets_(noise.chunk != nullptr &&
                   std::ranges::any_of(*noise.dense_reasons, &std::string::empty)),
      views_(has_offsets_ ? noise.parameters : at::TensorList()),
      uses_(noise.parameters.size()) {
  interposer.shortcuts = this;
  if (clean != nullptr) {
    clean->start_run();
  }
}

std::string FastPass::reader() const { return current_ != nullptr ? current_->name : "data()"; }

std::optional<size_t> FastPass::spared_argument(const OperatorFacts& facts,
                                                std::span<const c10::IValue> arguments) {
  current_ = &facts;
  call_ = LayerCall::of(facts, arguments, views_);
  if (!has_offsets_) {
    return std::nullopt;
  }
  if (call_) {
    const bool spares = call_->part && noise_.has_offsets(call_->part->place);
    return spares ? std::optional(call_->weight) : std::nullopt;
  }
  const bool reshapes_in_place = facts.writes_shapes && !facts.writes_values;
  const auto place = (facts.rearranges || reshapes_in_place) && holds_tensor(arguments[0])
                         ? views_.place_of(arguments[0].toTensor())
                         : std::nullopt;
  if (!place) {
    return std::nullopt;
  }
  // The change would reach only the view's stand-in, and so be lost.
  TORCH_CHECK(facts.rearranges || arguments[0].toTensor().is_same(noise_.parameters[*place]),
              "fwdgrad: the loss changes the shape of a weight's view in place, with ", facts.name,
              ". Use the operator that returns a new view.");
  return facts.rearranges && noise_.has_offsets(*place) ? std::optional<size_t>(0) : std::nullopt;
}

bool FastPass::answer(const c10::OperatorHandle& op, const OperatorFacts& facts,
                      torch::jit::Stack* stack, std::optional<size_t> spared) {
  const auto arguments = std::span(*stack).last(op.schema().arguments().size());
  std::optional<c10::impl::ExcludeDispatchKeyGuard> no_autocast;
  if ((facts.kind == OperatorFacts::Kind::kAttention ||
       facts.kind == OperatorFacts::Kind::kCrossEntropy) &&
      at::autocast::is_autocast_enabled(arguments[0].toTensor().device().type())) {
    convert_as_autocast(facts, arguments);
    no_autocast.emplace(c10::autocast_dispatch_keyset);
  }
  if (stacking_.level == 0 && facts.kind == OperatorFacts::Kind::kCrossEntropy) {
    return cross_entropy_in_parts(op, stack);
  }
  const StackedRule rule = call_ || spared ? nullptr : stacked_rule_for(op, facts, stacking_);
  if ((!call_ && !spared && rule == nullptr) || !stacking_.may_answer()) {
    return false;
  }
  if (spared && !call_) {
    return answer_view(op, facts, stack);
  }
  const auto result = call_ ? run_layer(*call_, arguments, spared.has_value())
                            : run_stacked(rule, op, arguments, stacking_);
  if (result) {
    auto closed = stacking_.close(*result);
    torch::jit::drop(*stack, arguments.size());
    stack->emplace_back(std::move(closed));
  }
  return result.has_value();
}

bool FastPass::answer_view(const c10::OperatorHandle& op, const OperatorFacts& facts,
                           torch::jit::Stack* stack) {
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
  if (!views_.follow(facts, arguments, results)) {
    return false;
  }
  const at::Tensor& parameter = noise_.parameters[*place];
  for_each_tensor(results, [&](const at::Tensor& view) {
    if (!view.is_same(parameter)) {
      interposer_.probe_view(view, [this, &parameter, view] {
        return views_.same_view_of(interposer_.resolve(parameter), view);
      });
    }
  });
  torch::jit::drop(*stack, arguments.size());
  stack->push_back(std::move(results[0]));
  return true;
}

std::optional<Stacked> FastPass::run_layer(const LayerCall& call,
                                           std::span<const c10::IValue> arguments,
                                           bool with_offsets) {
  const Layer& layer = call.layer;
  const auto input = stacking_.open(arguments[call.input].toTensor());
  const auto weight = stacking_.open(arguments[call.weight].toTensor());
  const auto bias = call.bias ? stacking_.open(arguments[*call.bias].toTensor()) : Stacked{};
  if (!input || !weight || !bias) {
    return std::nullopt;
  }
  const bool looks_up = layer.kind == Layer::Kind::kLookup;
  const auto computed_in = [device =
                                arguments[call.weight].toTensor().device()](const Stacked& tensor) {
    return under_autocast(tensor.dtype(), device);
  };
  const auto dtype = computed_in(*weight);
  if ((looks_up ? !with_offsets : computed_in(*input) != dtype) ||
      (bias->defined() && computed_in(*bias) != dtype) || is_left_to_libtorch(layer, *weight)) {
    return std::nullopt;
  }
  const PlainOperators plainly;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const auto moved = with_offsets && dtype == weight->dtype()
                         ? cheaper_weights(call, *input, weight->shared)
                         : std::nullopt;
  Stacked output = product(call, looks_up ? *input : input->to(dtype), moved.value_or(*weight));
  if (bias->defined() && !bias_fits(layer, bias->sizes(), output.sizes())) {
    return std::nullopt;
  }
  // A convolution keeps its channels last if its input does, and the closure may rely on that.
  const bool channels_last = layer.kind == Layer::Kind::kConvolution &&
                             !(output.varies() ? output.each : output.shared).is_contiguous();
  if (!output.is_constant()) {
    output.each = output.each.contiguous();
  }
  if (with_offsets && call.part && !moved) {
    add_offsets(output, layer, *call.part,
                looks_up ? *input : widened(arguments[call.input].toTensor(), *input));
  }
  if (bias->defined()) {
    add_bias(output, *bias, layer);
  }
  if (channels_last && output.varies()) {
    output.each = output.each.movedim(2, -1).contiguous().movedim(-1, 2);
  }
  return output;
}

// A convolution's offsets take a second convolution and a pass over the outputs, which costs more
// than forming a small weight, unless the members share the input.
std::optional<Stacked> FastPass::cheaper_weights(const LayerCall& call, const Stacked& input,
                                                 const at::Tensor& weight) {
  if (stacking_.dual || call.layer.kind != Layer::Kind::kConvolution || !call.part ||
      !weight.is_cpu() || has_16_bits(weight) ||
      !weight.is_same(noise_.parameters[call.part->place]) ||
      (!input.varies() && stacking_.members > 1) ||
      8 * weight.numel() > c10::multiply_integers(input.sizes())) {
    return std::nullopt;
  }
  const Perturbation& noise = *noise_.chunk->parts[call.part->place];
  if (!noise.factors().defined()) {
    return std::nullopt;
  }
  ++uses_[call.part->place];
  return Stacked{.each = weight.add(noise.formed(), noise_.scale)};
}

void FastPass::add_offsets(Stacked& output, const Layer& layer, const WeightPart& part,
                           const Stacked& input) {
  set_members_apart(output);
  const size_t number = uses_[part.place]++;
  const Dither dither{.key = noise_.rounding.fold(part.place).fold(number),
                      .first_member = noise_.chunk->members.first};
  noise_.chunk->parts[part.place]->add_offsets({.layer = layer,
                                                .part = part,
                                                .number = number,
                                                .input = input,
                                                .scale = noise_.scale,
                                                .dither = dither},
                                               output.each);
}

Stacked FastPass::widened(const at::Tensor& given, const Stacked& input) {
  // A CPU gains nothing from fewer launches, and is better off without the copy.
  if (given.is_cpu() || !has_16_bits(given) || given.is_inference()) {
    return input;
  }
  const int64_t writes = Unwrapped(given).value._version();
  if (const int64_t* noted = widened_from_.find(given); noted == nullptr || *noted != writes) {
    widened_from_.clear();
    widened_from_.set(given, writes);
    widened_ = input.to(at::kFloat);
  }
  return widened_;
}

Stacked FastPass::product(const LayerCall& call, const Stacked& input, const Stacked& weight) {
  const Layer& layer = call.layer;
  const auto by_each_weight = [&] {
    const auto each = weight.each.to(input.dtype());
    return layer.apply_each(input, call.inputs_first ? each.mT() : each.flatten(2));
  };
  if (weight.varies()) {
    return {.each = by_each_weight()};
  }
  const auto matrix = call.inputs_first ? weight.shared.t() : weight.shared;
  Stacked output;
  if (!input.varies()) {
    output.shared = clean_ != nullptr ? clean_->apply(layer, input.shared, matrix)
                                      : layer.apply(input.shared, matrix);
  }
  if (!input.is_constant()) {
    output.each = layer.apply(input.each, matrix);
  }
  if (!weight.is_constant()) {
    output.each = output.is_constant() ? by_each_weight() : output.each.add_(by_each_weight());
  }
  return output;
}

void FastPass::set_members_apart(Stacked& output) const {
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

void FastPass::add_bias(Stacked& output, Stacked bias, const Layer& layer) const {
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
