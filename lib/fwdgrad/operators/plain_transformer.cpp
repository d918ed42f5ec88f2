// Private LibTorch API: the operators of the transformer's inference path.
//
// With gradients off, as they are in our passes, Python's MultiheadAttention and transformer
// encoder call fused operators in evaluation mode. Those have no forward-mode rule, and read a
// float mask as a Boolean one. These stand-ins compute what the modules do with gradients on,
// following Vaswani et al. (2017), "Attention is all you need", section 3.
#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/_native_multi_head_attention.h>
#include <ATen/ops/_safe_softmax.h>
#include <ATen/ops/_transformer_encoder_layer_fwd.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linear.h>
#include <torch/library.h>

#include <cmath>
#include <limits>
#include <optional>
#include <tuple>

#include "fwdgrad/operators/plain_operators.h"

namespace fwdgrad::detail {
namespace {

using AttentionMask = std::optional<at::Tensor>;

/// `scores` is `[batch, heads, queries, keys]`. A float mask is added, and a Boolean one bars the
/// keys where it is true.
at::Tensor masked_scores(const at::Tensor& scores, const AttentionMask& given,
                         std::optional<int64_t> mask_type) {
  constexpr int64_t kKeyPadding = 1;
  if (!given || !given->defined()) {
    return scores;
  }
  const auto mask = mask_type == kKeyPadding ? given->reshape({scores.size(0), 1, 1, -1}) : *given;
  return mask.is_floating_point()
             ? scores + mask.to(scores.scalar_type())
             : scores.masked_fill(mask.to(at::kBool), -std::numeric_limits<double>::infinity());
}

std::tuple<at::Tensor, at::Tensor> plain_attention(
    const at::Tensor& query, const at::Tensor& key, const at::Tensor& value, int64_t width,
    int64_t heads, const at::Tensor& in_weight, const at::Tensor& in_bias,
    const at::Tensor& out_weight, const at::Tensor& out_bias, const AttentionMask& mask,
    bool need_weights, bool average_weights, std::optional<int64_t> mask_type) {
  // Only the fused operators take the nested tensors that a caller may have made.
  if (query.is_nested()) {
    const c10::impl::ExcludeDispatchKeyGuard fused(kPlainOperatorsKey);
    return at::_native_multi_head_attention(query, key, value, width, heads, in_weight, in_bias,
                                            out_weight, out_bias, mask, need_weights,
                                            average_weights, mask_type);
  }
  const auto project = [&](const at::Tensor& input, int64_t part) {
    return at::linear(input, in_weight.narrow(0, part * width, width),
                      in_bias.narrow(0, part * width, width))
        .unflatten(-1, {heads, width / heads})
        .transpose(1, 2);
  };
  const double scale = std::sqrt(static_cast<double>(heads) / static_cast<double>(width));
  const auto scores =
      masked_scores((project(query, 0) * scale).matmul(project(key, 1).mT()), mask, mask_type);
  // As in the modules, a query with every key barred gets zeros unless the weights are asked for.
  const auto weights = need_weights ? scores.softmax(-1) : at::_safe_softmax(scores, -1);
  const auto mixed = weights.matmul(project(value, 2)).transpose(1, 2).flatten(2);
  const auto output = at::linear(mixed, out_weight, out_bias);
  if (!need_weights) {
    return {output, at::Tensor()};
  }
  return {output, average_weights ? weights.mean(1) : weights};
}

at::Tensor plain_encoder_layer(const at::Tensor& input, int64_t width, int64_t heads,
                               const at::Tensor& in_weight, const at::Tensor& in_bias,
                               const at::Tensor& out_weight, const at::Tensor& out_bias,
                               bool use_gelu, bool norm_first, double epsilon,
                               const at::Tensor& gain_1, const at::Tensor& shift_1,
                               const at::Tensor& gain_2, const at::Tensor& shift_2,
                               const at::Tensor& weight_1, const at::Tensor& bias_1,
                               const at::Tensor& weight_2, const at::Tensor& bias_2,
                               const AttentionMask& mask, std::optional<int64_t> mask_type) {
  if (input.is_nested()) {
    const c10::impl::ExcludeDispatchKeyGuard fused(kPlainOperatorsKey);
    return at::_transformer_encoder_layer_fwd(input, width, heads, in_weight, in_bias, out_weight,
                                              out_bias, use_gelu, norm_first, epsilon, gain_1,
                                              shift_1, gain_2, shift_2, weight_1, bias_1, weight_2,
                                              bias_2, mask, mask_type);
  }
  const auto attend = [&](const at::Tensor& x) {
    return std::get<0>(plain_attention(x, x, x, width, heads, in_weight, in_bias, out_weight,
                                       out_bias, mask, /*need_weights=*/false,
                                       /*average_weights=*/false, mask_type));
  };
  const auto feed_forward = [&](const at::Tensor& x) {
    const auto hidden = at::linear(x, weight_1, bias_1);
    return at::linear(use_gelu ? at::gelu(hidden) : hidden.relu(), weight_2, bias_2);
  };
  const auto residual = [&](const at::Tensor& x, const auto& block, const at::Tensor& gain,
                            const at::Tensor& shift) {
    return norm_first ? x + block(at::layer_norm(x, {width}, gain, shift, epsilon))
                      : at::layer_norm(x + block(x), {width}, gain, shift, epsilon);
  };
  return residual(residual(input, attend, gain_1, shift_1), feed_forward, gain_2, shift_2);
}

/// TransformerEncoder turns a padded batch into a nested tensor only if the answer is true.
bool deny_left_alignment(const at::Tensor& /*input*/, const at::Tensor& /*mask*/) { return false; }

at::Tensor refuse_nesting(const at::Tensor& /*input*/, const at::Tensor& /*mask*/, bool /*check*/) {
  TORCH_CHECK_VALUE(false,
                    "fwdgrad::Estimator: the loss calls aten::_nested_tensor_from_mask, as a "
                    "TransformerEncoder with mask_check=False does in evaluation mode when "
                    "gradients are off. It would then compute another function than it does for "
                    "backprop. Make the encoder with enable_nested_tensor=False.");
}

TORCH_LIBRARY_IMPL(aten, TESTING_ONLY_GenericWrapper, library) {
  library.impl("_native_multi_head_attention", plain_attention);
  library.impl("_transformer_encoder_layer_fwd", plain_encoder_layer);
  library.impl("_nested_tensor_from_mask_left_aligned", deny_left_alignment);
  library.impl("_nested_tensor_from_mask", refuse_nesting);
}

}  // namespace
}  // namespace fwdgrad::detail
