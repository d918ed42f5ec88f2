// The rules for scaled_dot_product_attention.
#include <ATen/ops/_safe_softmax.h>
#include <ATen/ops/cat.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "fwdgrad/core/lazy_tensor.h"
#include "fwdgrad/run/stacked_formulas.h"

namespace fwdgrad::detail::stacked {
namespace {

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

/// So many scores stay in a CPU's cache. But a product needs some rows to reach its speed.
constexpr int64_t kScoresAtOnce = int64_t{1} << 20;
constexpr int64_t kLeastQueries = 32;

/// Whether the query, the key and the value are `[batch, heads, positions, features]` with one
/// batch size, and the mask is a constant, and there is no dropout.
bool is_usual_attention(const StackedCall& call) {
  const Stacked& query = call.tensors[kQuery];
  const auto is_usual = [&](const Stacked& tensor) {
    return tensor.dim() == 4 && tensor.sizes()[0] == query.sizes()[0] &&
           tensor.dtype() == query.dtype() &&
           (call.arguments[kGrouped].toBool()
                ? query.sizes()[1] % tensor.sizes()[1] == 0
                : tensor.sizes()[1] == query.sizes()[1] || tensor.sizes()[1] == 1);
  };
  const Stacked& mask = call.tensors[kMask];
  return std::all_of(call.tensors.begin(), call.tensors.begin() + kMask, is_usual) &&
         call.arguments[kDropout].toDouble() == 0 && mask.is_constant() &&
         (!mask.defined() || (mask.dim() <= 4 && !call.arguments[kCausal].toBool()));
}

/// Returns an argument in at least 32 bits, with a tangent, and with a head for each of the
/// query's.
Stacked by_head(const StackedCall& call, size_t place) {
  Stacked tensor =
      call.tensors[place].to(c10::promoteTypes(call.tensors[place].dtype(), at::kFloat));
  if (tensor.is_constant()) {
    tensor.each = call.stacking.empty_for(tensor.shared, tensor.sizes()).zero_();
  }
  const int64_t group = call.tensors[kQuery].sizes()[1] / tensor.sizes()[1];
  return group == 1 ? tensor
                    : Stacked{.shared = tensor.shared.repeat_interleave(group, 1),
                              .each = tensor.each.repeat_interleave(group, 2)};
}

/// Returns the softmax of the masked `scores`, which are those of the queries from number `first`
/// on.
at::Tensor attention_weights(const StackedCall& call, const at::Tensor& scores, int64_t first) {
  constexpr double kHidden = -std::numeric_limits<double>::infinity();
  if (const at::Tensor& given = call.tensors[kMask].shared; given.defined()) {
    const bool has_rows = given.dim() > 1 && given.size(-2) > 1;
    const auto mask = has_rows ? given.narrow(-2, first, scores.size(-2)) : given;
    return at::_safe_softmax(mask.is_floating_point()
                                 ? scores.add_(mask)
                                 : scores.masked_fill_(mask.logical_not(), kHidden),
                             -1);
  }
  if (call.arguments[kCausal].toBool()) {
    const auto latest = scores.slice(-1, first);
    latest.masked_fill_(latest.new_ones(latest.sizes().slice(2), at::kBool).triu_(1), kHidden);
  }
  return scores.softmax(-1);
}

}  // namespace

// The members join the batch, so that the fused kernel can serve them.
std::optional<Stacked> attention_values(const StackedCall& call) {
  if (!is_usual_attention(call)) {
    return std::nullopt;
  }
  if (std::ranges::all_of(call.tensors, &Stacked::is_constant)) {
    return Stacked{.shared = call.run()};
  }
  const int64_t members = call.stacking.members;
  const int64_t batch = call.tensors[kQuery].sizes()[0];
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

// With the scores S = Q K^T, P = softmax(S) and O = P V, the tangents are dS = [dQ, Q] [K, dK]^T
// and dO = (P dS) V - sum(P dS) O + P dV, where P dS is taken entry by entry. A block of queries
// goes at a time, so that no member holds a whole matrix of scores.
std::optional<Stacked> attention_tangents(const StackedCall& call) {
  if (!is_usual_attention(call)) {
    return std::nullopt;
  }
  if (std::ranges::all_of(call.tensors, &Stacked::is_constant)) {
    return Stacked{.shared = call.run()};
  }
  const Stacked query = by_head(call, kQuery);
  const Stacked key = by_head(call, kKey);
  const Stacked value = by_head(call, kValue);
  const int64_t members = call.stacking.members;
  const int64_t features = query.sizes()[3];
  const double scale = call.arguments[kScale].toOptional<double>().value_or(
      1 / std::sqrt(static_cast<double>(features)));
  const auto left =
      at::cat({query.each, query.shared.expand_as(query.each)}, -1).mul_(scale).contiguous();
  const auto right = at::cat({key.shared.expand_as(key.each), key.each}, -1).contiguous();
  const auto values = value.shared.expand_as(value.each).contiguous();
  // V beside each member's dV, so that one product with P serves them all.
  const auto side_by_side =
      at::cat({value.shared.unsqueeze(3), value.each.movedim(0, 3)}, 3).flatten(3);

  auto shape = query.sizes().vec();
  shape.back() = value.sizes()[3];
  const Stacked output{.shared = values.new_empty(shape),
                       .each = call.stacking.empty_for(values, shape)};
  const int64_t block =
      std::max(block_values_on(values.device(), kScoresAtOnce) / (right.numel() / right.size(-1)),
               kLeastQueries);
  for (int64_t first = 0; first < shape[2]; first += block) {
    const auto queries = [&](const at::Tensor& tensor) {
      return tensor.slice(-2, first, first + block);
    };
    const auto keys = [&](const at::Tensor& tensor) {
      return call.arguments[kCausal].toBool() ? tensor.slice(-2, 0, first + block) : tensor;
    };
    const auto scores =
        queries(left[0].slice(-1, features)).matmul(keys(right[0].slice(-1, 0, features)).mT());
    const auto weights = attention_weights(call, scores, first);
    const auto mixed =
        weights.matmul(keys(side_by_side)).unflatten(3, {1 + members, -1}).movedim(3, 0);
    const auto moved = queries(left).matmul(keys(right).mT()).mul_(weights);
    queries(output.shared).copy_(mixed[0]);
    queries(output.each)
        .copy_(moved.matmul(keys(values))
                   .add_(mixed.slice(0, 1))
                   .addcmul_(moved.sum(-1, /*keepdim=*/true), mixed[0], -1));
  }
  return output.to(call.tensors[kQuery].dtype());
}

}  // namespace fwdgrad::detail::stacked
