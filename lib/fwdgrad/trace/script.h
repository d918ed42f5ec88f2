// TorchScript optimises a method once it has run a few times, and keeps that graph. Parts of it
// then drop tangents, or read the weights behind the dispatcher's back, without a word.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <stdexcept>
#include <vector>

#include "fwdgrad/trace/model.h"

namespace torch::jit {
struct Graph;
struct Module;
}  // namespace torch::jit

namespace fwdgrad::detail {

class ScriptCheck {
 public:
  ScriptCheck();

  /// Throws if the latest graph to end on this thread, since construction, is such a one.
  void refuse_optimised_graph();

 private:
  std::shared_ptr<torch::jit::Graph> latest_;
};

/// Whether TorchScript's interpreter made `error`, in place of one that an operator threw.
bool came_from_script(const std::runtime_error& error);

/// Drops the optimised graphs of all of `module`'s methods, and of its submodules'.
void forget_optimised_graphs(const torch::jit::Module& module);

/// The result shares `module`.
std::shared_ptr<Model> model_of(const torch::jit::Module& module);

std::vector<at::Tensor> parameters_of(const torch::jit::Module& module);

}  // namespace fwdgrad::detail
