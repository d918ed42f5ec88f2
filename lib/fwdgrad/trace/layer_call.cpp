#include "fwdgrad/trace/layer_call.h"

#include <algorithm>

namespace fwdgrad::detail {
namespace {

using LayerArguments = std::span<const c10::IValue>;

/// A product of the arguments in `left` and the place after it.
std::optional<LayerCall> matrix_product(LayerArguments arguments, size_t left,
                                        const WeightViews& views) {
  const at::Tensor& first = arguments[left].toTensor();
  const at::Tensor& second = arguments[left + 1].toTensor();
  const bool first_is_known = first.dim() == 2 && views.place_of(first) && !views.place_of(second);
  if (second.dim() == 2 && !first_is_known) {
    return LayerCall{.layer = {}, .input = left, .weight = left + 1, .inputs_first = true};
  }
  const auto kind = second.dim() == 1 ? Layer::Kind::kLinear : Layer::Kind::kFromLeft;
  return LayerCall{.layer = {.kind = kind}, .input = left + 1, .weight = left};
}

/// From conv2d(input, weight, bias, stride, padding, dilation, groups) and its relatives. The
/// general operators have two more arguments before the groups.
std::optional<LayerCall> convolution_call(LayerArguments arguments, bool general) {
  const auto sizes = arguments[1].toTensor().sizes();
  if (sizes.size() < 3 || (general && arguments[6].toBool())) {
    return std::nullopt;
  }
  const size_t axes = sizes.size() - 2;
  const auto by_axis = [&](const c10::IValue& argument) {
    auto values = argument.toIntVector();
    return values.size() == 1 ? std::vector(axes, values.front()) : values;
  };
  Layer::Window window{.size = sizes.slice(2).vec(),
                       .stride = by_axis(arguments[3]),
                       .dilation = by_axis(arguments[5]),
                       .groups = arguments[general ? 8 : 6].toInt()};
  const auto& padding = arguments[4];
  if (!padding.isString()) {
    window.padding_before = window.padding_after = by_axis(padding);
  } else if (padding.toStringRef() == "valid") {
    window.padding_before = window.padding_after = std::vector<int64_t>(axes);
  } else if (padding.toStringRef() == "same" && window.dilation.size() == axes &&
             window.stride == std::vector<int64_t>(axes, 1)) {
    for (size_t axis = 0; axis < axes; ++axis) {
      const int64_t both = window.dilation[axis] * (window.size[axis] - 1);
      window.padding_before.push_back(both / 2);
      window.padding_after.push_back(both - (both / 2));
    }
  }
  if (window.padding_before.size() != axes) {
    return std::nullopt;
  }
  return LayerCall{.layer = {.kind = Layer::Kind::kConvolution, .window = std::move(window)},
                   .bias = 2};
}

std::optional<LayerCall> by_form(const OperatorFacts& facts, LayerArguments arguments,
                                 const WeightViews& views) {
  using enum OperatorFacts::Product;
  const auto is_matrix = [&](size_t place) { return arguments[place].toTensor().dim() == 2; };
  switch (facts.product) {
    case kNone:
      break;
    case kLinear:
      return LayerCall{.layer = {}, .bias = 2};
    case kMatmul:
      return matrix_product(arguments, 0, views);
    case kMm:
      return is_matrix(0) && is_matrix(1) ? matrix_product(arguments, 0, views) : std::nullopt;
    case kAddmm:
      if (auto call = matrix_product(arguments, 1, views);
          call && is_matrix(1) && is_matrix(2) && is_one(arguments[3]) && is_one(arguments[4])) {
        call->bias = 0;
        return call;
      }
      break;
    case kConvolution:
    case kGeneralConvolution:
      return convolution_call(arguments, facts.product == kGeneralConvolution);
    case kLookup:
      // Its weight, its indices, padding_idx and scale_grad_by_freq.
      if (!arguments[3].toBool()) {
        return LayerCall{.layer = {.kind = Layer::Kind::kLookup,
                                   .padding_row = std::max<int64_t>(arguments[2].toInt(), -1)},
                         .input = 1,
                         .weight = 0,
                         .inputs_first = true};
      }
  }
  return std::nullopt;
}

bool shapes_fit(const LayerCall& call, const at::Tensor& input, const at::Tensor& weight) {
  if (input.is_nested() || weight.is_nested() || input.numel() == 0 || weight.numel() == 0) {
    return false;
  }
  switch (call.layer.kind) {
    case Layer::Kind::kLookup:
      return weight.dim() == 2;
    case Layer::Kind::kConvolution:
      return input.dim() == weight.dim();
    default:
      return weight.dim() == 2 && input.dim() >= -call.layer.channels() &&
             input.size(call.layer.channels()) == weight.size(call.inputs_first ? 0 : 1);
  }
}

}  // namespace

std::optional<LayerCall> LayerCall::of(const OperatorFacts& facts, LayerArguments arguments,
                                       const WeightViews& views) {
  auto call = by_form(facts, arguments, views);
  if (!call) {
    return std::nullopt;
  }
  const at::Tensor& weight = arguments[call->weight].toTensor();
  if (!shapes_fit(*call, arguments[call->input].toTensor(), weight)) {
    return std::nullopt;
  }
  if (call->bias && !holds_tensor(arguments[*call->bias])) {
    call->bias.reset();
  }
  call->part = views.part_of(weight, call->inputs_first);
  return call;
}

}  // namespace fwdgrad::detail
