// Small networks that backprop trains as they are, but that a library which calls the loss many
// times can get wrong. Each has one twist between two linear layers.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "support/testing.h"

namespace fwdgrad::testing {

struct AwkwardModel : nn::Module {
  using Twist = std::function<at::Tensor(AwkwardModel&)>;

  AwkwardModel(const std::string& twist_name, at::Device device);

  at::Tensor loss() { return last(twist(*this)).sin().mean(); }
  /// The first layer's output: `[2, 3, 4]`.
  at::Tensor hidden() { return first(input).tanh(); }
  /// Everything that a pass may change, as one vector. It draws from the generators.
  at::Tensor state();

  nn::Linear first = register_module("first", nn::Linear(3, 4));
  nn::Linear last = register_module("last", nn::Linear(4, 2));
  at::Tensor table = register_parameter("table", torch::randn({3, 4}));
  at::Tensor teacher = register_parameter("teacher", torch::ones({4}), /*requires_grad=*/false);
  at::Tensor buffer = register_buffer("buffer", torch::rand({4}));
  at::Tensor spread = register_buffer("spread", torch::ones({4}));
  /// The module does not know of these.
  at::Tensor input;
  at::Tensor tokens;
  at::Tensor position;
  at::Tensor memory;
  at::Tensor sparse;
  at::Tensor kept;
  bool initialised = false;
  at::Generator generator;
  Twist twist;
};

std::vector<std::string> awkward_model_names();

/// The ways to measure slopes, such as "ES, looped".
std::vector<std::string> awkward_paths();

/// Requires that two steps by that path measure backprop's slopes, and leave what two plain passes
/// leave.
void require_like_backprop(const std::string& model_name, const std::string& path,
                           at::Device device = at::kCPU);

}  // namespace fwdgrad::testing
