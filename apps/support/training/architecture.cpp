#include "apps/support/training/architecture.h"

#include <c10/util/accumulate.h>
#include <fmt/ranges.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>

#include <cmath>
#include <stdexcept>

#include "fwdgrad/core/layout.h"
#include "fwdgrad/noise/noise_tensor.h"
#include "fwdgrad/objectives/mlp.h"
#include "fwdgrad/runtime/key.h"

namespace fwdgrad::apps {
namespace {

constexpr int64_t kKernelSize = 3;
constexpr int64_t kKernelStride = 2;

/// Names a layer's tensors as Python does at that `place` in an `nn.Sequential`.
void add_to_state(Network& network, size_t place, const torch::nn::Module& layer) {
  for (const auto& parameter : layer.named_parameters()) {
    network.state.emplace_back(fmt::format("{}.{}", place, parameter.key()), parameter.value());
  }
}

/// As in an `Mlp`: weights are N(0, 1 / inputs), and biases zero.
void initialise_layer(const at::Tensor& weight, const at::Tensor& bias, detail::Key key) {
  const at::NoGradGuard no_graph;
  const int64_t inputs = weight[0].numel();
  const auto noise = detail::noise_tensor({.key = key.value}, weight.size(0), inputs, at::kCPU);
  weight.copy_(noise.view_as(weight) / std::sqrt(static_cast<double>(inputs)));
  bias.zero_();
}

}  // namespace

Architecture::Architecture(const Protocol& protocol, std::vector<int64_t> image_shape,
                           int64_t classes, at::Device device)
    : convolutional_(protocol.model == kCnnModel),
      depth_(protocol.depth),
      image_shape_(std::move(image_shape)),
      classes_(classes),
      device_(device) {
  if (convolutional_ && image_shape_.size() != 2) {
    throw std::invalid_argument(fmt::format(
        "the cnn needs images with rows and columns, but these have the shape {}", image_shape_));
  }
  if (protocol.model_is_file()) {
    const auto network = script_.emplace(protocol.model, image_shape_, classes, device).build();
    script_size_ = ModelSize(*network.module);
    script_size_.units = std::max(script_size_.units, classes);
  }
}

Network Architecture::build(int64_t width, uint64_t seed) const {
  if (script_) {
    return script_->build();
  }
  auto network = convolutional_ ? cnn(width, seed) : perceptron(width, seed);
  network.module->to(device_);
  return network;
}

ModelSize Architecture::size(int64_t width) const {
  if (script_) {
    return script_size_;
  }
  ModelSize total(0, 0);
  for (const auto& shape : weight_shapes(width)) {
    total.weights += c10::multiply_integers(shape) + shape[0];
    total.units += shape[0];
  }
  return total;
}

std::vector<std::vector<int64_t>> Architecture::weight_shapes(int64_t width) const {
  std::vector<std::vector<int64_t>> shapes;
  // What is left of an image, for each channel.
  auto area = convolutional_ ? image_shape_ : std::vector<int64_t>{};
  int64_t inputs = convolutional_ ? 1 : c10::multiply_integers(image_shape_);
  for (int64_t layer = 0; layer < depth_; ++layer) {
    shapes.push_back({width, std::exchange(inputs, width)});
    for (auto& side : area) {
      side = (side + kKernelStride - 1) / kKernelStride;
      shapes.back().push_back(kKernelSize);
    }
  }
  shapes.push_back({classes_, width * c10::multiply_integers(area)});
  return shapes;
}

Network Architecture::perceptron(int64_t width, uint64_t seed) const {
  std::vector<int64_t> sizes(depth_ + 2, width);
  sizes.front() = c10::multiply_integers(image_shape_);
  sizes.back() = classes_;
  const Mlp mlp({.sizes = sizes, .seed = seed});
  Network network{.module = mlp.ptr(),
                  .logits = [mlp](const at::Tensor& inputs) { return mlp->forward(inputs); }};
  const auto layers = mlp->children();
  for (size_t l = 0; l < layers.size(); ++l) {
    add_to_state(network, 2 * l, *layers[l]);  // A ReLU has every other place.
  }
  return network;
}

Network Architecture::cnn(int64_t width, uint64_t seed) const {
  namespace nn = torch::nn;
  Network network{.module = std::make_shared<nn::Module>("Cnn")};
  const auto add = [&](size_t place, const auto& layer) {
    initialise_layer(layer->weight, layer->bias,
                     detail::Key{seed}.fold(detail::Purpose::kWeights).fold(place));
    add_to_state(network, place, *layer);
    return network.module->register_module(std::to_string(place), layer);
  };
  const auto shapes = weight_shapes(width);
  std::vector<std::shared_ptr<nn::Conv2dImpl>> convolutions;
  for (size_t l = 0; l + 1 < shapes.size(); ++l) {
    const nn::Conv2d layer(nn::Conv2dOptions(shapes[l][1], width, kKernelSize)
                               .stride(kKernelStride)
                               .padding(kKernelSize / 2));
    convolutions.push_back(add(2 * l, layer));
  }
  // After the ReLUs, a Flatten has a place too.
  const auto head = add((2 * convolutions.size()) + 1, nn::Linear(shapes.back()[1], classes_));
  network.logits = [convolutions, head, shape = image_shape_](const at::Tensor& inputs) {
    auto values = inputs.view({-1, 1, shape[0], shape[1]});
    for (const auto& convolution : convolutions) {
      values = convolution->forward(values).relu();
    }
    return head->forward(values.flatten(1));
  };
  return network;
}

}  // namespace fwdgrad::apps
