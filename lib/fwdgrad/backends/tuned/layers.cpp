#include "fwdgrad/backends/tuned/layers.h"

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

void LayerUse::add_gradients(at::TensorList sums, const at::Tensor& delta, double scale) const {
  layer.add_gradient(weight.of(sums[weight.place]), input, delta, scale);
  if (bias) {
    const int64_t channels = delta.size(layer.channels());
    const auto by_channel = layer.kind == Layer::Kind::kConvolution ? delta.flatten(2).sum(2)
                                                                    : delta.reshape({-1, channels});
    sums[*bias].add_(by_channel.sum(0), scale);
  }
}

void LayerFinder::start() {
  views_ = WeightViews(parameters_);
  outputs_.clear();
  uses_.clear();
  elsewhere_.assign(parameters_.size(), Elsewhere::kNowhere);
  products_ = 0;
  operators_ = 0;
}

void LayerFinder::see(const Call& call) {
  ++operators_;
  if (((!only_basic_ || call.name == "aten::t") &&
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

void LayerFinder::keep_to_examples(int64_t examples) {
  std::erase_if(uses_, [&](const LayerUse& use) {
    const bool looks_up = use.layer.kind == Layer::Kind::kLookup;
    // The indices of positions may happen to be as many as the examples, but form only one row.
    const int64_t places = looks_up ? use.input.dim() - 1 : use.output.dim() + use.layer.channels();
    const int64_t rows = use.output.size(0);
    if (use.is_basic || (places > 0 && (looks_up ? rows == examples : rows % examples == 0))) {
      return false;
    }
    Elsewhere& weight = elsewhere_[use.weight.place];
    weight = std::max(weight, looks_up ? Elsewhere::kAsTable : Elsewhere::kInAnyWay);
    if (use.bias) {
      elsewhere_[*use.bias] = Elsewhere::kInAnyWay;
    }
    return true;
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
  if (only_basic_ && !is_basic) {
    return false;
  }

  const auto& input = call.arguments[found->input].toTensor();
  const auto& output = call.results[0].toTensor();
  // Copies, since the closure may go on to change either in place.
  LayerUse use{.product = number,
               .layer = found->layer,
               .weight = *found->part,
               .is_basic = is_basic,
               .input = input.clone(),
               .output = output.clone()};
  note_read(input, call.name);
  if (found->bias) {
    use.bias = bias_for(use, call.arguments[*found->bias]);
    if (!use.bias) {
      note_read(call.arguments[*found->bias].toTensor(), call.name);
    }
  }
  outputs_[output.unsafeGetTensorImpl()] = {.tensor = output, .use = uses_.size()};
  uses_.push_back(std::move(use));
  return true;
}

bool LayerFinder::take_late_bias(const Call& call) {
  if (call.name != "aten::add_" || !is_one(call.arguments.back())) {
    return false;
  }
  const auto found = outputs_.find(call.arguments[0].toTensor().unsafeGetTensorImpl());
  if (found == outputs_.end() || found->second.read) {
    return false;
  }
  LayerUse& use = uses_[found->second.use];
  if (use.bias || use.layer.kind != Layer::Kind::kLinear) {
    return false;
  }
  use.bias = bias_for(use, call.arguments[1]);
  if (use.bias) {
    use.output = found->second.tensor.clone();
  }
  return use.bias.has_value();
}

std::optional<size_t> LayerFinder::bias_for(const LayerUse& use, const c10::IValue& value) const {
  const auto place = holds_tensor(value) ? views_.place_of(value.toTensor()) : std::nullopt;
  const bool fits =
      place && value.toTensor().is_same(parameters_[*place]) &&
      use.layer.kind != Layer::Kind::kFromLeft &&
      value.toTensor().sizes() == at::IntArrayRef{use.output.size(use.layer.channels())};
  return fits ? place : std::nullopt;
}

void LayerFinder::note_read(const at::Tensor& tensor, std::string_view by) {
  if (const auto place = views_.place_of(tensor)) {
    elsewhere_[*place] = Elsewhere::kInAnyWay;
  }
  const auto found = outputs_.find(tensor.unsafeGetTensorImpl());
  if (found == outputs_.end()) {
    return;
  }
  Output& output = found->second;
  uses_[output.use].rectified = !output.read && (by == "aten::relu" || by == "aten::relu_");
  output.read = true;
  if (by == "aten::relu_") {
    outputs_.erase(found);  // From here on, the tensor is the ReLU's output.
  }
}

void OffsetAdder::require_same_layers(bool same) const {
  if (!same) {
    on_other_layers_();
  }
  TORCH_CHECK_VALUE(same,
                    "fwdgrad::Estimator: to perturb activations, the closure must run the same "
                    "layers on the same shapes each time. Make any choice outside it, or use "
                    "Perturb::kWeights.");
}

void OffsetAdder::start() {
  products_ = 0;
  next_ = 0;
  read_.clear();
}

void OffsetAdder::finish() { require_same_layers(products_ == finder_.products()); }

void OffsetAdder::see(const Call& call) {
  if (is_product(call) || call.facts.rearranges) {
    for_each_tensor(call.arguments,
                    [&](const at::Tensor& tensor) { read_.insert(tensor.unsafeGetTensorImpl()); });
  }
  const auto& uses = finder_.uses();
  if (!is_product(call) || products_++ != (next_ < uses.size() ? uses[next_].product : -1)) {
    return;
  }
  const auto& output = call.results[0].toTensor();
  const LayerUse& use = uses[next_];
  require_same_layers(read_.contains(parameters_[use.weight.place].unsafeGetTensorImpl()) &&
                      output.sizes() == use.output.sizes());
  const auto offset = call.interposer.resolve(offsets_[next_++]);
  call.results[0] = output.add(offset.dim() == output.dim() ? offset : offset.view_as(output));
}

}  // namespace fwdgrad::detail
