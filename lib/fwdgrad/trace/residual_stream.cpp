#include "fwdgrad/trace/residual_stream.h"

#include <algorithm>
#include <array>
#include <utility>

#include "fwdgrad/guesses/backprop.h"
#include "fwdgrad/trace/interposer.h"

namespace fwdgrad::detail {
namespace {

/// A layer and its LoRA adapter make a sum of so many terms, which is no stream.
constexpr size_t kBranchTerms = 2;

/// Whether the operator's result is near enough to its first argument, value for value, that the
/// guess can take their gradients to be the same. The norms are for models that apply one to the
/// stream itself, as BERT does.
bool carries_stream(std::string_view name) {
  constexpr std::array<std::string_view, 14> kCarriers{
      "aten::view",      "aten::view_as",    "aten::reshape_as", "aten::reshape", "aten::flatten",
      "aten::unflatten", "aten::contiguous", "aten::clone",      "aten::to",      "aten::type_as",
      "aten::dropout",   "aten::dropout_",   "aten::layer_norm", "aten::rms_norm"};
  return std::ranges::find(kCarriers, name) != kCarriers.end();
}

/// Returns the value of a plain number. Python passes those to operators as tensors.
std::optional<double> number_in(const c10::IValue& value) {
  if (value.isDouble() || value.isInt()) {
    return value.toScalar().toDouble();
  }
  const bool wrapped =
      holds_tensor(value) && value.toTensor().unsafeGetTensorImpl()->is_wrapped_number();
  return wrapped ? std::optional(value.toTensor().item<double>()) : std::nullopt;
}

}  // namespace

void ResidualStream::start() {
  sums_.clear();
  writers_.clear();
  additions_ = 0;
  end_ = -1;
  offsets_.clear();
}

void ResidualStream::finish() {
  if (std::exchange(expected_end_, end_) != end_) {
    offsets_.clear();
  }
}

void ResidualStream::see(const Call& call) {
  if (call.results.size() != 1 || !holds_tensor(call.results[0])) {
    return;
  }
  const at::Tensor& result = call.results[0].toTensor();
  if (call.facts.product != OperatorFacts::Product::kNone) {
    const int64_t product = trace_.products() - 1;
    sums_.set(result, {{product, Term()}});
    if (recorded_head() && !trace_.uses().empty() && trace_.uses().back().product == product) {
      watch(product, result);
    }
  } else if (carries_stream(call.facts.name)) {
    sums_.set(result, terms_of(call.arguments[0], result));
  } else if (call.facts.name == "aten::add" || call.facts.name == "aten::add_") {
    see_addition(call);
  } else if (call.facts.name == "aten::mul" || call.facts.name == "aten::mul_") {
    see_multiplication(call);
  } else if (call.facts.writes_values && !call.facts.written.empty()) {
    sums_.erase(result);
  }
}

void ResidualStream::backpropagate(const at::Tensor& losses) {
  const at::AutoGradMode with_graph(true);
  std::vector<at::Tensor> offsets;
  for (const auto& entry : offsets_) {
    offsets.push_back(entry.second);
  }
  const auto found = gradients_where_reached(losses.sum(), offsets);
  size_t place = 0;
  for (const auto& entry : offsets_) {
    if (const at::Tensor& gradient = found[place++]; gradient.defined()) {
      gradients_[entry.first] = gradient;
    }
  }
  TORCH_CHECK_VALUE(gradients_.contains(kEnd),
                    "fwdgrad::HeadBackpropGuess: the loss has no gradient at the end of the "
                    "residual stream. Compute it without NoGradGuard, detach() or item(). For a "
                    "loss that has no gradient, use ES with no guess.");
}

bool ResidualStream::takes(const LayerUse& use) const {
  return use.layer.kind == Layer::Kind::kLinear && writers_.contains(use.product) &&
         use.result.size() == gradients_.at(kEnd).numel();
}

bool ResidualStream::covers(const LayerUse& use) const {
  return takes(use) || (use.layer.kind == Layer::Kind::kLinear && gradients_.contains(use.product));
}

at::Tensor ResidualStream::gradient(const LayerUse& use, double scale) const {
  if (const auto exact = gradients_.find(use.product); exact != gradients_.end()) {
    return exact->second.mul(scale);
  }
  const Term& term = writers_.at(use.product);
  const auto scaled = gradients_.at(kEnd).mul(scale * term.factor);
  return (term.gain.defined() ? scaled.mul_(term.gain) : scaled).reshape(use.result.shape);
}

void ResidualStream::watch(int64_t number, const at::Tensor& result) {
  const auto offset = result.new_zeros({}).expand_as(result).variable_data().requires_grad_();
  const at::AutoGradMode with_graph(true);
  result.add_(offset);
  offsets_[number] = offset;
}

ResidualStream::Terms ResidualStream::terms_of(const c10::IValue& value, const at::Tensor& result,
                                               double factor) {
  const bool fits = holds_tensor(value) && value.toTensor().numel() == result.numel();
  const Terms* known = fits ? sums_.find(value.toTensor()) : nullptr;
  Terms terms = known != nullptr ? *known : Terms();
  for (auto& term : terms) {
    term.second.factor *= factor;
  }
  return terms;
}

void ResidualStream::see_multiplication(const Call& call) {
  const at::Tensor& result = call.results[0].toTensor();
  const bool first_is_whole = call.arguments[0].toTensor().sizes() == result.sizes();
  const c10::IValue& other = call.arguments[first_is_whole ? 1 : 0];
  const auto number = number_in(other);
  Terms terms = terms_of(call.arguments[first_is_whole ? 0 : 1], result, number.value_or(1));
  if (!number) {
    // A norm that is written out multiplies a block's output by a positive number for each row,
    // which the guess ignores, and then by a gain for each channel.
    const auto factors = holds_tensor(other) ? other.toTensor() : at::Tensor();
    if (terms.size() > kBranchTerms || !factors.defined() || factors.dim() == 0 ||
        (factors.dim() > 1 && factors.size(-1) > 1)) {
      terms.clear();
    }
    for (auto& entry : terms) {
      if (at::Tensor& gain = entry.second.gain; factors.dim() == 1) {
        gain = gain.defined() ? gain.mul(factors.detach()) : factors.detach().clone();
      }
    }
  }
  sums_.set(result, std::move(terms));
}

void ResidualStream::see_addition(const Call& call) {
  const at::Tensor& result = call.results[0].toTensor();
  Terms terms = terms_of(call.arguments[0], result);
  const double alpha = number_in(call.arguments.back()).value_or(1);
  for (const auto& [product, term] : terms_of(call.arguments[1], result, alpha)) {
    const auto [place, is_new] = terms.emplace(product, term);
    place->second.factor += is_new ? 0 : term.factor;
  }
  const auto is_whole = [&](const c10::IValue& value) {
    return holds_tensor(value) && value.toTensor().sizes() == result.sizes();
  };
  // A bias is added too, but is broadcast.
  if (!terms.empty() && result.dim() > 1 && is_whole(call.arguments[0]) &&
      is_whole(call.arguments[1])) {
    if (terms.size() >= std::min(writers_.size(), kBranchTerms + 1)) {
      writers_ = terms;
      end_ = additions_;
    }
    if (additions_++ == expected_end_) {
      watch(kEnd, result);
      call.interposer.show_graph();
      call.interposer.shortcuts = &shortcuts_;
    }
  }
  sums_.set(result, std::move(terms));
}

}  // namespace fwdgrad::detail
