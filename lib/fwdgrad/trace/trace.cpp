#include "fwdgrad/trace/trace.h"

#include <ATen/core/ivalue.h>

#include <algorithm>
#include <array>

namespace fwdgrad::detail {
namespace {

/// Whether the operator reads only the shape, dtype or device of the argument in this place.
bool ignores_values(std::string_view name, size_t place) {
  constexpr std::array<std::string_view, 5> kSecond{"aten::to", "aten::type_as", "aten::expand_as",
                                                    "aten::view_as", "aten::reshape_as"};
  if (place == 0) {
    return name.starts_with("aten::new_") || name.ends_with("_like");
  }
  return std::ranges::find(kSecond, name) != kSecond.end();
}

bool is_product(const Call& call) { return call.facts.product != OperatorFacts::Product::kNone; }

bool is_basic_layer(const LayerCall& found, const WeightPart& part, const Call& call) {
  if (found.layer.kind == Layer::Kind::kConvolution) {
    return found.layer.window.size.size() == 2 && call.name != "aten::convolution";
  }
  return found.layer.kind == Layer::Kind::kLinear && !part.rows_are_inputs &&
         found.input < found.weight && call.name != "aten::mm";
}

}  // namespace

void LayerFinder::start() {
  views_ = WeightViews(parameters_);
  outputs_.clear();
  copies_.clear();
  uses_.clear();
  elsewhere_.assign(parameters_.size(), Elsewhere::kNowhere);
  room_ = setting_.input_budget.value_or(0);
  products_ = 0;
  operators_ = 0;
}

void LayerFinder::see(const Call& call) {
  ++operators_;
  if (((!setting_.only_basic || call.name == "aten::t") &&
       views_.follow(call.facts, call.arguments, call.results)) ||
      take_layer(call) || take_late_bias(call)) {
    return;
  }
  for (size_t place = 0; place < call.arguments.size(); ++place) {
    if (!ignores_values(call.name, place)) {
      for_each_tensor(call.arguments.subspan(place, 1),
                      [&](const at::Tensor& tensor) { note_read(tensor, call.name); });
    }
  }
}

void LayerFinder::drop_uses(const std::function<Elsewhere(const LayerUse&)>& fate) {
  std::erase_if(uses_, [&](const LayerUse& use) {
    const Elsewhere way = fate(use);
    elsewhere_[use.weight.place] = std::max(elsewhere_[use.weight.place], way);
    if (use.bias && way != Elsewhere::kNowhere) {
      elsewhere_[*use.bias] = Elsewhere::kInAnyWay;
    }
    return way != Elsewhere::kNowhere;
  });
}

bool LayerFinder::take_layer(const Call& call) {
  if (!is_product(call)) {
    return false;
  }
  const int64_t number = products_++;
  if (call.results[0].toTensor().numel() == 0) {
    return true;  // On an empty batch, it adds nothing to any gradient.
  }
  const auto found = LayerCall::of(call.facts, call.arguments, views_);
  if (!found || !found->part || found->layer.window.size.size() > 2) {
    return false;
  }
  const bool is_basic = is_basic_layer(*found, *found->part, call);
  if (setting_.only_basic && !is_basic) {
    return false;
  }

  const auto& input = call.arguments[found->input].toTensor();
  const auto& output = call.results[0].toTensor();
  LayerUse use{.product = number,
               .layer = found->layer,
               .input_argument = found->input,
               .weight = *found->part,
               .is_basic = is_basic,
               .result = {.shape = output.sizes().vec(), .dtype = output.scalar_type()}};
  note_read(input, call.name);
  if (found->bias) {
    use.bias = bias_for(use, call.arguments[*found->bias]);
    if (!use.bias) {
      note_read(call.arguments[*found->bias].toTensor(), call.name);
    }
  }
  outputs_.set(output, {.use = uses_.size()});
  uses_.push_back(std::move(use));
  keep(input, output);
  return true;
}

void LayerFinder::keep(const at::Tensor& input, const at::Tensor& output) {
  if (!kept_inputs()) {
    return;
  }
  // Copies, since the closure may go on to change either in place.
  LayerUse& latest = uses_.back();
  if (!setting_.input_budget) {
    latest.output = output.clone().variable_data();
  }
  if (const Copy* copy = copies_.find(input);
      copy != nullptr && copy->version == input._version()) {
    latest.input = copy->values;
    return;
  }
  room_ -= setting_.input_budget ? static_cast<int64_t>(input.nbytes()) : 0;
  if (!kept_inputs()) {
    copies_.clear();
    std::ranges::for_each(uses_, [](LayerUse& use) { use.input.reset(); });
    return;
  }
  latest.input = input.clone().variable_data();
  if (!input.is_inference()) {
    copies_.set(input, {.values = latest.input, .version = input._version()});
  }
}

bool LayerFinder::take_late_bias(const Call& call) {
  if (call.name != "aten::add_" || !is_one(call.arguments.back())) {
    return false;
  }
  const at::Tensor& output = call.arguments[0].toTensor();
  const Output* found = outputs_.find(output);
  if (found == nullptr || found->read) {
    return false;
  }
  LayerUse& use = uses_[found->use];
  if (use.bias || use.layer.kind != Layer::Kind::kLinear) {
    return false;
  }
  use.bias = bias_for(use, call.arguments[1]);
  if (use.bias && use.output.defined()) {
    use.output = output.clone().variable_data();
  }
  return use.bias.has_value();
}

std::optional<size_t> LayerFinder::bias_for(const LayerUse& use, const c10::IValue& value) const {
  const auto place = holds_tensor(value) ? views_.place_of(value.toTensor()) : std::nullopt;
  const bool fits =
      place && value.toTensor().is_same(parameters_[*place]) &&
      use.layer.kind != Layer::Kind::kFromLeft &&
      value.toTensor().sizes() == at::IntArrayRef{use.result.shape.end()[use.layer.channels()]};
  return fits ? place : std::nullopt;
}

void LayerFinder::note_read(const at::Tensor& tensor, std::string_view by) {
  if (const auto place = views_.place_of(tensor)) {
    elsewhere_[*place] = Elsewhere::kInAnyWay;
  }
  Output* output = outputs_.find(tensor);
  if (output == nullptr) {
    return;
  }
  uses_[output->use].rectified = !output->read && (by == "aten::relu" || by == "aten::relu_");
  output->read = true;
  if (by == "aten::relu_") {
    outputs_.erase(tensor);  // From here on, the tensor is the ReLU's output.
  }
}

void LayerVisitor::require_same_layers(bool same) const {
  if (!same) {
    on_other_layers_();
  }
  TORCH_CHECK_VALUE(same,
                    "fwdgrad::Estimator: to perturb activations, the closure must run the same "
                    "layers on the same shapes each time. Make any choice outside it, or use "
                    "Perturb::kWeights.");
}

void LayerVisitor::start() {
  products_ = 0;
  next_ = 0;
  read_.clear();
}

void LayerVisitor::finish() { require_same_layers(products_ == finder_.products()); }

void LayerVisitor::see(const Call& call) {
  if (is_product(call) || call.facts.rearranges) {
    for_each_tensor(call.arguments,
                    [&](const at::Tensor& tensor) { read_.insert(tensor.unsafeGetTensorImpl()); });
  }
  const auto& uses = finder_.uses();
  if (!is_product(call) || products_++ != (next_ < uses.size() ? uses[next_].product : -1)) {
    return;
  }
  const LayerUse& use = uses[next_];
  require_same_layers(read_.contains(parameters_[use.weight.place].unsafeGetTensorImpl()) &&
                      call.results[0].toTensor().sizes() == use.result.shape);
  visit_(next_++, call);
}

void add_to_output(const Call& call, const at::Tensor& offset) {
  const at::Tensor& output = call.results[0].toTensor();
  call.results[0] = output.add(offset.sizes() == output.sizes() ? offset : offset.view_as(output));
}

}  // namespace fwdgrad::detail
