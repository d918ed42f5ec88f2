#include "fwdgrad/trace/trace.h"

#include <c10/util/hash.h>

#include "fwdgrad/operators/unwrapped.h"
#include "fwdgrad/trace/layer_call.h"

namespace fwdgrad::detail {
namespace {

bool is_basic_layer(const LayerCall& found, const WeightPart& part, const Call& call) {
  if (found.layer.kind == Layer::Kind::kConvolution) {
    return found.layer.window.size.size() == 2 && call.facts.name != "aten::convolution";
  }
  return found.layer.kind == Layer::Kind::kLinear && !part.rows_are_inputs &&
         found.input < found.weight && call.facts.name != "aten::mm";
}

}  // namespace

void Trace::start() {
  *this = Trace(parameters_, std::move(setting_));
  other_reads_.resize(parameters_.size());
  readers_.resize(parameters_.size());
  room_ = setting_.input_budget;
}

void Trace::see(const Call& call) {
  operators_hash_ =
      c10::hash_combine(operators_hash_, std::hash<std::string_view>()(call.facts.name));
  for (const auto& argument : call.arguments) {
    operators_hash_ = (3 * operators_hash_) + (argument.isBool() && argument.toBool() ? 1 : 0);
  }
  if (views_.follow(call.facts, call.arguments, call.results)) {
    return;
  }
  const bool is_product = call.facts.is_product();
  products_ += is_product ? 1 : 0;
  if (!(is_product ? take_layer(call) : take_late_bias(call))) {
    // A product on an empty batch adds nothing to any gradient.
    const bool is_empty = is_product && call.results[0].toTensor().numel() == 0;
    for (size_t place = 0; place < call.arguments.size(); ++place) {
      for_each_tensor(call.arguments.subspan(place, 1), [&](const at::Tensor& tensor) {
        note_read(tensor, call.facts.name, !is_empty && !call.facts.ignores_values(place));
      });
    }
  }
  if (setting_.follows_dependence) {
    follow_dependence(call);
  }
}

void Trace::drop_uses(const std::function<OtherRead(const LayerUse&)>& fate) {
  std::erase_if(uses_, [&](const LayerUse& use) {
    const OtherRead way = fate(use);
    note_other_read(use, way);
    return way != OtherRead::kNone;
  });
}

void Trace::note_other_read(const LayerUse& use, OtherRead way) {
  other_reads_[use.weight.place] = std::max(other_reads_[use.weight.place], way);
  if (use.bias && way != OtherRead::kNone) {
    other_reads_[*use.bias] = OtherRead::kAny;
  }
}

uint64_t Trace::fingerprint() const {
  uint64_t hash = operators_hash_;
  for (const auto& use : uses_) {
    hash = c10::hash_combine(hash, c10::get_hash(use.product, use.weight.place, use.result.shape));
  }
  return hash;
}

bool Trace::take_layer(const Call& call) {
  const auto found = LayerCall::of(call.facts, call.arguments, views_);
  if (!found || !found->part || call.results[0].toTensor().numel() == 0) {
    return false;
  }
  const auto& input = call.arguments[found->input].toTensor();
  const auto& output = call.results[0].toTensor();
  const Copy* copy = input.is_inference() ? nullptr : copies_.find(input);
  LayerUse use{
      .product = products_ - 1,
      .layer = found->layer,
      .input_argument = found->input,
      .weight = *found->part,
      .is_basic = is_basic_layer(*found, *found->part, call) &&
                  views_.is_whole(call.arguments[found->weight].toTensor()),
      .result = {.shape = output.sizes().vec(), .dtype = output.scalar_type()},
      .input = copy != nullptr && copy->version == input._version() ? copy->values : at::Tensor()};
  note_read(input, call.facts.name);
  if (found->bias) {
    use.bias = bias_for(use, call.arguments[*found->bias]);
    if (!use.bias) {
      note_read(call.arguments[*found->bias].toTensor(), call.facts.name);
    }
  }
  if (!setting_.records(use, call)) {
    note_other_read(use, OtherRead::kAny);
    return true;
  }
  // These are copies, since the closure may go on to change either tensor in place.
  use.output = setting_.keeps_outputs ? output.clone().variable_data() : at::Tensor();
  if (!use.input.defined() && makes_room(input.nbytes())) {
    use.input = input.clone().variable_data();
    copies_.set(input,
                {.values = use.input, .version = input.is_inference() ? 0 : input._version()});
  }
  outputs_.set(output, {.use = uses_.size()});
  uses_.push_back(std::move(use));
  return true;
}

bool Trace::makes_room(size_t bytes) {
  if (!kept_inputs()) {
    return false;
  }
  room_ -= static_cast<int64_t>(bytes);
  if (!kept_inputs()) {
    copies_.clear();
    for (LayerUse& use : uses_) {
      use.input = use.inactive = at::Tensor();
    }
  }
  return kept_inputs();
}

bool Trace::take_late_bias(const Call& call) {
  if (call.facts.name != "aten::add_" || !is_one(call.arguments.back())) {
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
  use.has_late_bias = use.bias.has_value();
  if (use.bias && use.output.defined()) {
    use.output = output.clone().variable_data();
  }
  return use.has_late_bias;
}

std::optional<size_t> Trace::bias_for(const LayerUse& use, const c10::IValue& value) const {
  const auto place = holds_tensor(value) ? views_.place_of(value.toTensor()) : std::nullopt;
  const bool fits =
      place && value.toTensor().is_same(parameters_[*place]) &&
      use.layer.kind != Layer::Kind::kFromLeft &&
      value.toTensor().sizes() == at::IntArrayRef{use.result.shape.end()[use.layer.channels()]};
  return fits ? place : std::nullopt;
}

void Trace::note_read(const at::Tensor& tensor, std::string_view by, bool for_values) {
  if (const auto place = views_.place_of(tensor)) {
    other_reads_[*place] = for_values ? OtherRead::kAny : other_reads_[*place];
    if (readers_[*place].empty()) {
      readers_[*place] = by;
    }
  }
  Output* output = for_values ? outputs_.find(tensor) : nullptr;
  if (output == nullptr) {
    return;
  }
  LayerUse& use = uses_[output->use];
  use.rectified = !std::exchange(output->read, true) && (by == "aten::relu" || by == "aten::relu_");
  use.inactive = use.rectified && makes_room(tensor.numel()) ? tensor.le(0) : at::Tensor();
  if (by == "aten::relu_") {
    outputs_.erase(tensor);  // From here on, the tensor is the ReLU's output.
  }
}

bool Trace::depends_on_parameters(const at::Tensor& tensor) const {
  return views_.place_of(tensor) || dependent_.contains(Unwrapped(tensor).memory());
}

void Trace::follow_dependence(const Call& call) {
  bool any = false;
  for_each_tensor(call.arguments,
                  [&](const at::Tensor& tensor) { any |= depends_on_parameters(tensor); });
  if (!any) {
    return;
  }
  // Forgetting freed memory at every operator would be slow if the closure keeps much of it.
  if (dependent_.size() >= 2 * dependent_when_pruned_) {
    std::erase_if(dependent_, [](const auto& entry) { return entry.second.expired(); });
    dependent_when_pruned_ = dependent_.size();
  }
  for_each_tensor(call.results, [&](const at::Tensor& result) {
    if (const Unwrapped plain(result); plain.memory() != nullptr) {
      dependent_.try_emplace(plain.memory(), plain.value.storage().getWeakStorageImpl());
    }
  });
}

}  // namespace fwdgrad::detail
