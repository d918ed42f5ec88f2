// The rules for normalisation, attention and the cross-entropy.
#include "fwdgrad/run/stacked_formulas.h"

#include <ATen/core/Reduction.h>
#include <ATen/ops/_scaled_dot_product_attention_math.h>
#include <ATen/ops/add.h>
#include <ATen/ops/native_layer_norm.h>
#include <ATen/ops/sub.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

namespace fwdgrad::detail::stacked {
namespace {

/// These formulas take several steps, each of which would round a 16-bit value.
bool has_32_bits_or_more(const Stacked& tensor) {
  return tensor.dtype() == at::kFloat || tensor.dtype() == at::kDouble;
}

/// The arguments of scaled_dot_product_attention.
enum AttentionArgument : uint8_t {
  kQuery,
  kKey,
  kValue,
  kMask,
  kDropout,
  kCausal,
  kScale,
  kGrouped
};

/// Whether the query, the key and the value are `[batch, heads, positions, features]` with one
/// batch size, and the mask is a constant, and there is no dropout.
bool is_usual_attention(const StackedCall& call) {
  const Stacked& query = call.tensors[kQuery];
  const auto is_usual = [&](const Stacked& tensor) {
    return tensor.dim() == 4 && tensor.sizes()[0] == query.sizes()[0] &&
           tensor.dtype() == query.dtype();
  };
  const Stacked& mask = call.tensors[kMask];
  return std::all_of(call.tensors.begin(), call.tensors.begin() + kMask, is_usual) &&
         has_32_bits_or_more(query) && call.arguments[kDropout].toDouble() == 0 &&
         mask.is_constant() && (!mask.defined() || mask.dim() <= 4);
}

/// Multiplies each member's `left` by the shared `right`, without a copy of that for each.
at::Tensor times_shared(const at::Tensor& left, const at::Tensor& right) {
  return left.movedim(0, 2)
      .flatten(2, 3)
      .matmul(right)
      .unflatten(2, {left.size(0), -1})
      .movedim(2, 0);
}

/// Multiplies the shared `left` by each member's `right`, likewise.
at::Tensor shared_times(const at::Tensor& left, const at::Tensor& right) {
  return left.matmul(right.movedim(0, 3).flatten(3))
      .unflatten(3, {right.size(0), -1})
      .movedim(3, 0);
}

/// Whether it takes `[examples, classes]` that depend on the members, and constant labels, with no
/// class weights and no smoothing.
bool is_usual_cross_entropy(const StackedCall& call) {
  const Stacked& logits = call.tensors[kLogits];
  const Stacked& labels = call.tensors[kLabels];
  return !logits.is_constant() && logits.dim() == 2 && has_32_bits_or_more(logits) &&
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

// The members join the batch, so that a CPU can take its fused kernel.
std::optional<Stacked> attention_values(const StackedCall& call) {
  const Stacked& query = call.tensors[kQuery];
  if (!is_usual_attention(call) || !(query.varies() ? query.each : query.shared).is_cpu()) {
    return std::nullopt;
  }
  if (std::ranges::all_of(call.tensors, &Stacked::is_constant)) {
    return Stacked{.shared = call.run()};
  }
  const int64_t members = call.stacking.members;
  const int64_t batch = query.sizes()[0];
  const auto joined = [&](size_t place) {
    const Stacked& tensor = call.tensors[place];
    const auto all = tensor.varies() ? tensor.each : tensor.shared;
    return all.expand({members, batch, -1, -1, -1}).flatten(0, 1);
  };
  const Stacked& mask = call.tensors[kMask];
  const bool mask_has_batch = mask.defined() && mask.dim() == 4 && mask.sizes()[0] > 1;
  const at::Tensor masks = mask_has_batch ? joined(kMask) : mask.shared;
  const auto result = call.run({{kQuery, joined(kQuery)},
                                {kKey, joined(kKey)},
                                {kValue, joined(kValue)},
                                {kMask, masks.defined() ? masks : c10::IValue()}});
  return Stacked{.each = result.unflatten(0, {members, batch})};
}

// With the scores S, P = softmax(S) and O = P V, the tangents are dP = P (dS - sum(P dS)), entry by
// entry, and dO = dP V + P dV.
std::optional<Stacked> attention_tangents(const StackedCall& call) {
  if (!is_usual_attention(call) ||
      std::any_of(call.tensors.begin(), call.tensors.begin() + kMask,
                  [](const Stacked& tensor) { return tensor.is_constant(); }) ||
      (call.tensors[kMask].defined() && call.arguments[kCausal].toBool())) {
    return std::nullopt;
  }
  const Stacked& query = call.tensors[kQuery];
  // Several heads of the query may share one of the key and the value.
  const auto by_head = [&](const Stacked& tensor) {
    const int64_t group = query.sizes()[1] / tensor.sizes()[1];
    return group == 1 || !call.arguments[kGrouped].toBool()
               ? tensor
               : Stacked{.shared = tensor.shared.repeat_interleave(group, 1),
                         .each = tensor.each.repeat_interleave(group, 2)};
  };
  const Stacked key = by_head(call.tensors[kKey]);
  const Stacked value = by_head(call.tensors[kValue]);
  std::optional<at::Tensor> mask;
  if (const at::Tensor& given = call.tensors[kMask].shared; given.defined()) {
    constexpr double kHidden = -std::numeric_limits<double>::infinity();
    mask = given.scalar_type() != at::kBool
               ? given
               : query.shared.new_full(given.sizes(), kHidden).masked_fill_(given, 0);
  }
  const double scale = call.arguments[kScale].toOptional<double>().value_or(
      1 / std::sqrt(static_cast<double>(query.sizes()[3])));
  const auto [output, weights] = at::_scaled_dot_product_attention_math(
      query.shared, key.shared, value.shared, mask, /*dropout_p=*/0,
      call.arguments[kCausal].toBool(), /*dropout_mask=*/{}, scale);

  const auto scores = times_shared(query.each, key.shared.mT())
                          .add_(times_shared(key.each, query.shared.mT()).mT());
  scores.mul_(weights.mul(scale));
  scores.addcmul_(scores.sum(-1, /*keepdim=*/true), weights, -1);
  auto tangents = call.stacking.empty_for(output, output.sizes());
  at::add_out(tangents, times_shared(scores, value.shared), shared_times(weights, value.each));
  return Stacked{.shared = output, .each = tangents};
}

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
  const Stacked& input = call.tensors[0];
  const Stacked& gain = call.tensors[2];
  const Stacked& bias = call.tensors[3];
  if (input.is_constant() || !call.has_one_dtype() || !has_32_bits_or_more(input)) {
    return std::nullopt;
  }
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

}  // namespace fwdgrad::detail::stacked
