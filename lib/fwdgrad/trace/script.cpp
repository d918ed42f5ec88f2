#include "fwdgrad/trace/script.h"

#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/runtime/graph_executor.h>
#include <torch/csrc/jit/runtime/graph_iterator.h>

#include <algorithm>
#include <string_view>
#include <utility>

#include "fwdgrad/core/layout.h"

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

/// A list or dictionary may be changed in place, so this copies one, though not what it holds.
c10::IValue with_own_container(const c10::IValue& value) {
  if (value.isGenericDict()) {
    return value.toGenericDict().copy();
  }
  return value.isList() ? value.toList().copy() : value;
}

/// Returns what a list or dictionary holds, or else the value itself.
std::vector<c10::IValue> items_of(const c10::IValue& value) {
  if (!value.isGenericDict()) {
    return value.isList() ? value.toListRef().vec() : std::vector{value};
  }
  std::vector<c10::IValue> items;
  for (const auto& entry : value.toGenericDict()) {
    items.insert(items.end(), {entry.key(), entry.value()});
  }
  return items;
}

template <typename List>
std::vector<at::Tensor> tensors_in(const List& list) {
  std::vector<at::Tensor> tensors;
  for (const auto& tensor : list) {
    tensors.push_back(tensor);
  }
  return tensors;
}

/// Returns a function that gives the attributes of `module`, and of its submodules, the values that
/// they have now, and returns whether any had been assigned another.
std::function<bool()> attribute_restorer(const torch::jit::Module& module) {
  std::vector<std::pair<torch::jit::ObjectPtr, std::vector<c10::IValue>>> saved;
  for (const auto& part : module.modules()) {
    auto& slots = saved.emplace_back(part._ivalue(), part._ivalue()->slots()).second;
    std::ranges::transform(slots, slots.begin(), with_own_container);
  }
  return [saved = std::move(saved)] {
    bool changed = false;
    for (const auto& [object, slots] : saved) {
      for (size_t i = 0; i < slots.size(); ++i) {
        if (!std::ranges::equal(items_of(object->getSlot(i)), items_of(slots[i]),
                                &c10::IValue::is)) {
          object->setSlot(i, slots[i]);
          changed = true;
        }
      }
    }
    return changed;
  };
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

std::shared_ptr<Model> model_of(const torch::jit::Module& module) {
  auto model = std::make_shared<Model>(
      Model{.buffers = distinct(tensors_in(module.buffers())),
            .script = std::make_shared<const torch::jit::Module>(module),
            .note_attributes = [module] { return attribute_restorer(module); }});
  for (const auto& parameter : module.named_parameters()) {
    model->name(parameter.value, parameter.name);
  }
  return model;
}

std::vector<at::Tensor> parameters_of(const torch::jit::Module& module) {
  return tensors_in(module.parameters());
}

}  // namespace fwdgrad::detail
