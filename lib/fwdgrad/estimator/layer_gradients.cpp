#include "fwdgrad/estimator/layer_gradients.h"

#include <ATen/TensorOperators.h>

#include "fwdgrad/runtime/own_arithmetic.h"

namespace fwdgrad::detail {
namespace {

/// On a CPU, a lean step forms a matrix's gradient this many values at a time. Most matrices then
/// go whole, and so need not be formed twice to be normalised.
constexpr int64_t kLayerBlockValues = int64_t{1} << 22;

}  // namespace

LayerGradients::LayerGradients(const Task& task, const LayerPlan& plan,
                               const std::vector<LazyTensor>& deltas,
                               const std::vector<size_t>& left_out, GradientWriter& writer)
    : task_(task), plan_(plan), deltas_(deltas), writer_(writer), pending_(task.parameters.size()) {
  for (const auto& use : plan.uses()) {
    ++pending_[use.weight.place].uses;
  }
  for (const size_t place : left_out) {
    pending_[place].left_out = true;
  }
}

void LayerGradients::take(size_t number, const at::Tensor& input, const at::Tensor& inactive) {
  if (number < next_) {
    return;
  }
  ++next_;
  const OwnArithmetic own_arithmetic;  // The closure may have turned gradients or autocast on.
  const LayerUse& use = plan_.uses()[number];
  const auto delta =
      deltas_[number].whole().to(plan_.layout().working_dtype()).reshape(use.result.shape);
  if (plan_.credit().count() > 1) {
    delta.div_(plan_.credit().count());
  }
  if (inactive.defined()) {
    delta.masked_fill_(inactive, 0);
  }
  if (use.bias) {
    at::Tensor& sum = pending_[*use.bias].as_bias;
    sum = sum.defined() ? sum + use.bias_gradient(delta) : use.bias_gradient(delta);
  }
  if (Pending& weight = pending_[use.weight.place]; !weight.left_out) {
    // Layers that share an input, as attention's do, follow one another.
    if (!input.is_same(latest_input_) || use.layer.kind != Layer::Kind::kLinear) {
      whitened_ = use.whitened(input, task_.options.whitening);
      latest_input_ = use.layer.kind == Layer::Kind::kLinear ? input : at::Tensor();
    }
    weight.terms.push_back({.use = &use, .input = whitened_, .delta = delta});
    if (weight.terms.size() == weight.uses) {
      write_weight(use.weight.place);
    }
  }
}

void LayerGradients::finish() {
  for (size_t place = 0; place < pending_.size(); ++place) {
    if (pending_[place].as_bias.defined() && !pending_[place].left_out) {
      writer_.write(place, LazyTensor::of(pending_[place].as_bias).front());
    }
  }
}

void LayerGradients::write_weight(size_t place) {
  const auto terms = std::exchange(pending_[place].terms, {});
  const at::Tensor& weights = task_.parameters[place];
  LazyTensor gradient{.shape = c10::DimVector(weights.sizes())};
  gradient.block_values =
      weights.dim() == 2 ? block_values_on(weights.device(), kLayerBlockValues) : weights.numel();
  gradient.add_rows = [&](const at::Tensor& given, int64_t first, int64_t count) {
    auto sum = given.defined()
                   ? given
                   : weights.new_zeros({count, gradient.columns()}, plan_.layout().working_dtype());
    for (const Term& term : terms) {
      term.use->add_weight_gradient(sum, first, term.input, term.delta);
    }
    return sum;
  };
  writer_.write(place, gradient);
}

}  // namespace fwdgrad::detail
