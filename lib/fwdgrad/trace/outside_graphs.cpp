#include "fwdgrad/trace/outside_graphs.h"

#include <ATen/record_function.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <unordered_set>
#include <vector>

namespace fwdgrad::detail {
namespace {

std::optional<size_t> parameter_at(const torch::autograd::Node* node, const WeightMemory& weights) {
  const auto* leaf = dynamic_cast<const torch::autograd::AccumulateGrad*>(node);
  return leaf != nullptr ? weights.place_of(leaf->variable) : std::nullopt;
}

}  // namespace

std::optional<size_t> computed_earlier_from(const at::Tensor& tensor, const WeightMemory& weights,
                                            uint64_t first_node) {
  const torch::autograd::Node* last = (tensor.is_view() ? tensor._base() : tensor).grad_fn().get();
  // Each thread numbers its own nodes, and another thread's may belong to the closure.
  if (last == nullptr || last->sequence_nr() >= first_node ||
      last->thread_id() != at::RecordFunction::currentThreadId()) {
    return std::nullopt;
  }
  std::unordered_set<const torch::autograd::Node*> seen{nullptr};
  for (std::vector open{last}; !open.empty();) {
    const auto* node = open.back();
    open.pop_back();
    if (const auto place = parameter_at(node, weights)) {
      return place;
    }
    for (const auto& edge : node->next_edges()) {
      if (seen.insert(edge.function.get()).second) {
        open.push_back(edge.function.get());
      }
    }
  }
  return std::nullopt;
}

bool accumulates_into(const WeightMemory& weights) {
  return parameter_at(torch::autograd::get_current_node().get(), weights).has_value();
}

}  // namespace fwdgrad::detail
