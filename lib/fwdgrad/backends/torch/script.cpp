#include "fwdgrad/backends/torch/script.h"

#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/runtime/graph_executor.h>
#include <torch/csrc/jit/runtime/graph_iterator.h>

#include <string_view>
#include <utility>

namespace fwdgrad::detail {
namespace {

bool has_opaque_parts(std::shared_ptr<torch::jit::Graph> graph) {
  torch::jit::DepthFirstGraphNodeIterator nodes(graph);
  for (const auto* node = nodes.next(); node != nullptr; node = nodes.next()) {
    if (node->hasAttribute(c10::attr::Subgraph) && node->kind() != c10::prim::FallbackGraph) {
      return true;
    }
  }
  return false;
}

template <typename List>
std::vector<at::Tensor> tensors_in(const List& list) {
  std::vector<at::Tensor> tensors;
  for (const auto& tensor : list) {
    tensors.push_back(tensor);
  }
  return tensors;
}

}  // namespace

ScriptCheck::ScriptCheck() : latest_(torch::jit::lastExecutedOptimizedGraph()) {
  if (latest_ && has_opaque_parts(latest_)) {
    // Another run of that same graph would not show. Only running a graph replaces the record.
    torch::jit::Stack nothing;
    torch::jit::GraphExecutor(std::make_shared<torch::jit::Graph>(), "nothing").run(nothing);
    latest_ = torch::jit::lastExecutedOptimizedGraph();
  }
}

void ScriptCheck::refuse_optimised_graph() {
  const auto graph = torch::jit::lastExecutedOptimizedGraph();
  // Not a c10::Error, since a loop would be wrong too.
  if (graph && graph != std::exchange(latest_, graph) && has_opaque_parts(graph)) {
    throw std::invalid_argument(
        "fwdgrad::Estimator: TorchScript has optimised a graph in the loss, which cannot be "
        "probed. Give the estimator the torch::jit::Module itself, and it undoes that; or call "
        "torch::jit::setGraphExecutorOptimize(false) before the module first runs.");
  }
}

bool came_from_script(const std::runtime_error& error) {
  return std::string_view(error.what()).starts_with("The following operation failed in the Torch");
}

void forget_optimised_graphs(const torch::jit::Module& module) {
  for (const auto& part : module.modules()) {
    for (torch::jit::Method method : part.get_methods()) {
      if (method.function().isGraphFunction() && method.get_executor().isOptimized()) {
        method.get_executor().debugFlushCompilationCache();
      }
    }
  }
}

std::shared_ptr<const torch::jit::Module> share(const torch::jit::Module& module) {
  return std::make_shared<const torch::jit::Module>(module);
}

std::vector<at::Tensor> parameters_of(const torch::jit::Module& module) {
  return tensors_in(module.parameters());
}

std::vector<at::Tensor> buffers_of(const torch::jit::Module& module) {
  return tensors_in(module.buffers());
}

}  // namespace fwdgrad::detail
