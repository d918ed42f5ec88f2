#include "fwdgrad/backends/torch/layers.h"

#include <ATen/core/ivalue.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/im2col.h>

#include <algorithm>
#include <array>

namespace fwdgrad::detail {
namespace {

/// Where an operator takes the parts of a layer. `nn::Linear` calls addmm, or for other than
/// matrices matmul and then add_. TorchScript calls linear, and a trace _convolution.
struct Product {
  std::string_view name;
  size_t input;
  size_t weight;
  std::optional<size_t> bias;
  bool transposed;
};

constexpr std::array<Product, 5> kProducts{{
    {.name = "aten::addmm", .input = 1, .weight = 2, .bias = 0, .transposed = true},
    {.name = "aten::matmul", .input = 0, .weight = 1, .bias = {}, .transposed = true},
    {.name = "aten::linear", .input = 0, .weight = 1, .bias = 2, .transposed = false},
    {.name = "aten::conv2d", .input = 0, .weight = 1, .bias = 2, .transposed = false},
    {.name = "aten::_convolution", .input = 0, .weight = 1, .bias = 2, .transposed = false},
}};

constexpr int64_t kPatchValues = int64_t{1} << 20;

/// Whether the operator reads only the shape, dtype or device of the argument in this place.
bool ignores_values(std::string_view name, size_t place) {
  constexpr std::array<std::string_view, 5> kSecond{"aten::to", "aten::type_as", "aten::expand_as",
                                                    "aten::view_as", "aten::reshape_as"};
  if (place == 0) {
    return name.starts_with("aten::new_") || name.ends_with("_like");
  }
  return std::ranges::find(kSecond, name) != kSecond.end();
}

const Product* product_named(std::string_view name) {
  const auto* found = std::ranges::find(kProducts, name, &Product::name);
  return found == kProducts.end() ? nullptr : found;
}

/// Whether each of these factors, such as addmm's alpha, is 1.
bool all_ones(std::span<const c10::IValue> factors) {
  return std::ranges::all_of(factors, [](const c10::IValue& factor) {
    return factor.isScalar() && factor.toScalar().equal(1);
  });
}

void require_same_layers(bool same) {
  TORCH_CHECK_VALUE(same,
                    "fwdgrad::Estimator: to perturb activations, the closure must run the same "
                    "layers on the same shapes each time. Make any choice outside it, or use "
                    "Perturb::kWeights.");
}

/// From conv2d(input, weight, bias, stride, padding, dilation, groups). _convolution has two more
/// arguments before the groups.
LayerUse::Window window_of(std::span<const c10::IValue> arguments, bool traced) {
  const auto pair = [](const c10::IValue& value) {
    const auto values = value.toIntVector();
    return std::vector{values.front(), values.back()};
  };
  LayerUse::Window window{.size = arguments[1].toTensor().sizes().slice(2).vec(),
                          .stride = pair(arguments[3]),
                          .dilation = pair(arguments[5]),
                          .padding = {},
                          .groups = arguments[traced ? 8 : 6].toInt()};
  const auto& padding = arguments[4];
  for (const size_t axis : {1, 0}) {
    int64_t both = 0;
    if (!padding.isString()) {
      both = 2 * pair(padding)[axis];
    } else if (padding.toStringRef() == "same") {
      both = window.dilation[axis] * (window.size[axis] - 1);
    }
    window.padding.insert(window.padding.end(), {both / 2, both - (both / 2)});
  }
  return window;
}

}  // namespace

at::Tensor LayerUse::weight_gradient(const at::Tensor& delta) const {
  // An example that failed has a delta of zero, and must add nothing whatever its input.
  const auto inputs = input.to(delta.scalar_type()).nan_to_num(0, 0, 0);
  if (!window) {
    return delta.reshape({-1, delta.size(-1)}).t().mm(inputs.reshape({-1, inputs.size(-1)}));
  }
  // An image's patches are many times its size, so a few images go at a time.
  const int64_t images = std::max<int64_t>(
      kPatchValues / (delta[0][0].numel() * inputs.size(1) * window->size[0] * window->size[1]), 1);
  const auto by_group = [&](const at::Tensor& values) {
    return values.flatten(2).movedim(0, 1).flatten(1).unflatten(0, {window->groups, -1});
  };
  at::Tensor sum;
  for (int64_t first = 0; first < inputs.size(0); first += images) {
    const auto padded =
        at::constant_pad_nd(inputs.slice(0, first, first + images), window->padding);
    const auto patches = at::im2col(padded, window->size, window->dilation, {0, 0}, window->stride);
    const auto part = by_group(delta.slice(0, first, first + images)).bmm(by_group(patches).mT());
    sum = sum.defined() ? sum.add_(part) : part;
  }
  return sum;
}

at::Tensor LayerUse::bias_gradient(const at::Tensor& delta) const {
  return window ? delta.flatten(2).sum(2).sum(0) : delta.reshape({-1, delta.size(-1)}).sum(0);
}

void LayerFinder::start() {
  known_.clear();
  uses_.clear();
  elsewhere_.assign(parameters_.size(), false);
  products_ = 0;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    remember(parameters_[i], Role::kParameter, i);
  }
}

void LayerFinder::see(const Call& call) {
  if (call.name == "aten::t") {
    if (const Known* weight = find(call.arguments[0], Role::kParameter)) {
      remember(call.results[0].toTensor(), Role::kTransposed, weight->index);
      return;
    }
  }
  if (take_layer(call) || take_late_bias(call)) {
    return;
  }
  for (size_t place = 0; place < call.arguments.size(); ++place) {
    if (!ignores_values(call.name, place)) {
      for_each_tensor(call.arguments.subspan(place, 1),
                      [&](const at::Tensor& tensor) { note_read(tensor, call.name); });
    }
  }
}

LayerFinder::Known* LayerFinder::find(const c10::IValue& value, Role role) {
  const auto found =
      value.isTensor() ? known_.find(value.toTensor().unsafeGetTensorImpl()) : known_.end();
  return found != known_.end() && found->second.role == role ? &found->second : nullptr;
}

void LayerFinder::remember(const at::Tensor& tensor, Role role, size_t index) {
  known_[tensor.unsafeGetTensorImpl()] = {.tensor = tensor, .role = role, .index = index};
}

bool LayerFinder::take_layer(const Call& call) {
  const Product* product = product_named(call.name);
  if (product == nullptr) {
    return false;
  }
  const int64_t number = products_++;
  const auto& arguments = call.arguments;
  const Known* weight =
      find(arguments[product->weight], product->transposed ? Role::kTransposed : Role::kParameter);
  const auto& input = arguments[product->input].toTensor();
  const bool traced = call.name == "aten::_convolution";
  const bool convolves = traced || call.name == "aten::conv2d";
  const bool deconvolves = traced && arguments[6].toBool();
  if (weight == nullptr || weight->tensor.dim() < 2 || (convolves && input.dim() != 4) ||
      deconvolves || (call.name == "aten::addmm" && !all_ones(arguments.subspan(3)))) {
    return false;
  }

  const auto& output = call.results[0].toTensor();
  // Copies, since the closure may go on to change either in place.
  LayerUse use{
      .product = number, .weight = weight->index, .input = input.clone(), .output = output.clone()};
  if (convolves) {
    use.window = window_of(arguments, traced);
  }
  note_read(input, call.name);
  if (product->bias && arguments[*product->bias].isTensor()) {
    const Known* bias = find(arguments[*product->bias], Role::kParameter);
    if (bias != nullptr &&
        bias->tensor.sizes() == at::IntArrayRef{output.size(convolves ? 1 : -1)}) {
      use.bias = bias->index;
    } else {
      note_read(arguments[*product->bias].toTensor(), call.name);
    }
  }
  remember(output, Role::kOutput, uses_.size());
  uses_.push_back(std::move(use));
  return true;
}

bool LayerFinder::take_late_bias(const Call& call) {
  if (call.name != "aten::add_" || !all_ones(call.arguments.last(1))) {
    return false;
  }
  const Known* output = find(call.arguments[0], Role::kOutput);
  const Known* bias = find(call.arguments[1], Role::kParameter);
  if (output == nullptr || bias == nullptr || output->read) {
    return false;
  }
  LayerUse& use = uses_[output->index];
  if (use.bias || use.window || bias->tensor.sizes() != at::IntArrayRef{use.output.size(-1)}) {
    return false;
  }
  use.bias = bias->index;
  use.output = output->tensor.clone();
  return true;
}

void LayerFinder::note_read(const at::Tensor& tensor, std::string_view by) {
  const auto found = known_.find(tensor.unsafeGetTensorImpl());
  if (found == known_.end()) {
    return;
  }
  Known& known = found->second;
  if (known.role != Role::kOutput) {
    elsewhere_[known.index] = true;
    return;
  }
  uses_[known.index].rectified = !known.read && (by == "aten::relu" || by == "aten::relu_");
  known.read = true;
  if (by == "aten::relu_") {
    known_.erase(found);  // From here on, the tensor is the ReLU's output.
  }
}

void OffsetAdder::start() {
  products_ = 0;
  next_ = 0;
  read_.clear();
}

void OffsetAdder::finish() { require_same_layers(products_ == finder_.products()); }

void OffsetAdder::see(const Call& call) {
  const Product* product = product_named(call.name);
  if (product != nullptr || call.name == "aten::t") {
    read_.insert(
        call.arguments[product != nullptr ? product->weight : 0].toTensor().unsafeGetTensorImpl());
  }
  const auto& uses = finder_.uses();
  if (product == nullptr || products_++ != (next_ < uses.size() ? uses[next_].product : -1)) {
    return;
  }
  const auto& output = call.results[0].toTensor();
  require_same_layers(read_.contains(parameters_[uses[next_].weight].unsafeGetTensorImpl()) &&
                      output.sizes() == offsets_[next_].sizes());
  call.results[0] = output.add(call.interposer.resolve(offsets_[next_++]));
}

}  // namespace fwdgrad::detail
