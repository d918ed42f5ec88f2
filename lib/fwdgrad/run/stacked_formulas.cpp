// The rules for normalisation and the cross-entropy.
#include "fwdgrad/run/stacked_formulas.h"

#include <ATen/core/Reduction.h>
#include <ATen/ops/native_layer_norm.h>
#include <ATen/ops/sub.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "fwdgrad/runtime/rounding.h"

namespace fwdgrad::detail::stacked {
namespace {

/// Whether it takes `[examples, classes]` that depend on the members, and constant labels, with no
/// class weights and no smoothing.
bool is_usual_cross_entropy(const StackedCall& call) {
  const Stacked& logits = call.tensors[kLogits];
  const Stacked& labels = call.tensors[kLabels];
  return !logits.is_constant() && logits.dim() == 2 && !has_16_bits(logits.each) &&
         labels.is_constant() && labels.dtype() == at::kLong &&
         labels.sizes() == logits.sizes().slice(0, 1) && !call.tensors[kWeights].defined() &&
         call.arguments[kSmoothing].toDouble() == 0;
}

at::Tensor counted_labels(const StackedCall& call) {
  return call.tensors[kLabels].shared.ne(call.arguments[kIgnored].toInt());
}

/// Reduces `terms`, `[members, examples]`, as the call asks.
at::Tensor reduced_over_examples(const StackedCall& call, const at::Tensor& terms) {
  const int64_t reduction = call.arguments[kReduction].toInt();
  if (reduction == at::Reduction::None) {
    return terms;
  }
  const auto sums = terms.sum(1);
  return reduction == at::Reduction::Sum ? sums : sums.div_(counted_labels(call).sum());
}

}  // namespace

std::optional<Stacked> cross_entropy_values(const StackedCall& call) {
  if (!is_usual_cross_entropy(call)) {
    return std::nullopt;
  }
  const int64_t members = call.stacking.members;
  const auto terms = call.run({{kLogits, call.tensors[kLogits].each.flatten(0, 1)},
                               {kLabels, call.tensors[kLabels].shared.repeat({members})},
                               {kReduction, int64_t{at::Reduction::None}}});
  return Stacked{.each = reduced_over_examples(call, terms.unflatten(0, {members, -1}))};
}

// An example's tangent is the mean of its logits' tangents under the softmax, less its label's.
std::optional<Stacked> cross_entropy_tangents(const StackedCall& call) {
  if (!is_usual_cross_entropy(call)) {
    return std::nullopt;
  }
  const Stacked& logits = call.tensors[kLogits];
  const auto value = call.run();
  const auto ignored = counted_labels(call).logical_not_();
  const auto labels = call.tensors[kLabels].shared.masked_fill(ignored, 0);
  const auto labelled =
      logits.each.gather(2, labels.expand({logits.each.size(0), -1}).unsqueeze(2));
  const auto means = logits.each.transpose(0, 1).bmm(logits.shared.softmax(1).unsqueeze(2));
  const auto terms =
      labelled.neg_().add_(means.transpose(0, 1)).squeeze(2).masked_fill_(ignored, 0);
  return Stacked{.shared = value, .each = reduced_over_examples(call, terms)};
}

// With n = (x - mean) / deviation, the tangent is dn = (dx - mean(dx) - n mean(n dx)) / deviation.
std::optional<Stacked> layer_norm_tangents(const StackedCall& call) {
  if (call.tensors[0].is_constant() || !call.has_one_dtype()) {
    return std::nullopt;
  }
  // The formula takes several steps, each of which would round a 16-bit value.
  const Stacked input = call.tensors[0].to(c10::promoteTypes(call.tensors[0].dtype(), at::kFloat));
  const Stacked& gain = call.tensors[2];
  const Stacked& bias = call.tensors[3];
  const auto shape = call.arguments[1].toIntVector();
  const auto value = call.run();
  const auto [normal, mean, inverse_deviation] =
      at::native_layer_norm(input.shared, shape, {}, {}, call.arguments[4].toDouble());
  std::vector<int64_t> dims(shape.size());
  std::iota(dims.begin(), dims.end(), -std::ssize(shape));

  auto tangents = input.each.mul(normal);
  const auto along_normal = tangents.mean(dims, /*keepdim=*/true);
  at::sub_out(tangents, input.each, input.each.mean(dims, /*keepdim=*/true));
  tangents.addcmul_(along_normal, normal, -1);
  tangents.mul_(gain.defined() ? gain.shared.mul(inverse_deviation) : inverse_deviation);
  if (!gain.is_constant()) {
    tangents.addcmul_(gain.aligned(input.dim()), normal);
  }
  if (!bias.is_constant()) {
    tangents.add_(bias.aligned(input.dim()));
  }
  return Stacked{.shared = value, .each = tangents};
}

// Each channel is mapped by y = a x + b, with a = gain / deviation and b = bias - a mean.
std::optional<Stacked> batch_norm(const StackedCall& call) {
  const Stacked& given = call.tensors[0];
  const auto parts = std::span(call.tensors).subspan(1, 4);
  const bool is_narrow = has_16_bits(given.varies() ? given.each : given.shared);
  const auto has_channels = [&](const Stacked& part) {
    return part.defined() && part.sizes() == given.sizes().slice(1, 1) &&
           (part.dtype() == given.dtype() || (part.dtype() == at::kFloat && is_narrow));
  };
  if (call.arguments[5].toBool() || given.dim() < 2 || !std::ranges::all_of(parts, has_channels) ||
      !parts[2].is_constant() || !parts[3].is_constant() ||
      (given.is_constant() && (call.stacking.dual || parts[0].is_constant()))) {
    return std::nullopt;
  }
  const auto wide = is_narrow ? at::kFloat : given.dtype();
  const Stacked& gain = parts[0];
  const Stacked& bias = parts[1];
  const auto mean = parts[2].shared.to(wide);
  const auto inverse_deviation =
      parts[3].shared.to(wide).add(call.arguments[7].toDouble()).rsqrt_();
  const auto by_channel = [&](const at::Tensor& values) {
    std::vector<int64_t> shape(given.dim() + 1, 1);
    shape[0] = -1;
    shape[2] = mean.size(0);
    return values.reshape(shape);
  };
  const auto value_of = [](const Stacked& part) { return part.varies() ? part.each : part.shared; };
  const auto a = value_of(gain).mul(inverse_deviation);
  if (!call.stacking.dual) {
    const auto b = value_of(bias).addcmul(a, mean, -1);
    return Stacked{.each =
                       value_of(given).mul(by_channel(a)).add_(by_channel(b)).to(given.dtype())};
  }
  const auto tangents = given.each.mul(by_channel(a));
  if (!gain.is_constant()) {
    tangents.addcmul_(by_channel(gain.each.mul(inverse_deviation)),
                      given.shared.sub(by_channel(mean)));
  }
  if (!bias.is_constant()) {
    tangents.add_(by_channel(bias.each));
  }
  return Stacked{.shared = call.run(), .each = tangents};
}

}  // namespace fwdgrad::detail::stacked
