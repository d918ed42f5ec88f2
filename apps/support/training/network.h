// A classifier of any kind, as a run trains it.
#pragma once

#include <torch/nn/module.h>

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace torch::jit {
struct Module;
}  // namespace torch::jit

namespace fwdgrad::apps {

struct Network {
  /// Holds the parameters and the buffers, and switches between training and evaluation.
  std::shared_ptr<torch::nn::Module> module{};
  /// `[examples, pixels]` to `[examples, classes]`.
  std::function<at::Tensor(const at::Tensor&)> logits{};
  /// The module's tensors, under the names that the same network has in Python.
  std::vector<std::pair<std::string, at::Tensor>> state{};
  /// For a model from a file, what `module` wraps and keeps alive.
  const torch::jit::Module* script = nullptr;
};

/// Writes the state as Python's `torch.save(model.state_dict(), path)` does.
void save_state_dict(const Network& network, const std::filesystem::path& path);

}  // namespace fwdgrad::apps
