#include "fwdgrad/run/looped.h"

#include <ATen/ops/stack.h>
#include <torch/csrc/autograd/function.h>

#include "fwdgrad/operators/dual_level.h"
#include "fwdgrad/trace/swapped_values.h"

namespace fwdgrad::detail {
namespace {

/// Returns the names of the loss's custom functions, from its graph. LibTorch's error lacks them.
std::string custom_functions_in(const PerturbedLoss& loss) {
  const at::AutoGradMode recording(true);
  const auto result = loss.run({});
  std::set<std::string> names;
  std::unordered_set<const torch::autograd::Node*> seen{nullptr};
  for (std::vector<const torch::autograd::Node*> open{result.grad_fn().get()}; !open.empty();) {
    const auto* node = open.back();
    open.pop_back();
    if (seen.insert(node).second) {
      constexpr std::string_view kPrefix = "torch::autograd::CppNode";
      if (const auto name = node->name(); name.starts_with(kPrefix)) {
        names.insert(name.substr(kPrefix.size()));
      } else if (c10::demangle(typeid(*node).name()) == "torch::autograd::PyNode") {
        names.insert("<" + name.substr(0, name.rfind("Backward")) + ">");
      }
      for (const auto& edge : node->next_edges()) {
        open.push_back(edge.function.get());
      }
    }
  }
  return c10::Join(" and ", names);
}

}  // namespace

Evaluator::Tangents LoopedEvaluator::tangents(const Chunk& chunk) {
  const auto members = chunk.formed();
  const SwappedValues swapped(loss.tensors);
  for (size_t i = 0; i < members.size(); ++i) {
    if (!fills_its_memory(loss.tensors[i])) {
      swapped.set(i, swapped.original(i).clone());
    }
  }
  at::Tensor centre;
  std::vector<at::Tensor> slopes;
  for (int64_t member = 0; member < chunk.members.count; ++member) {
    try {
      const DualLevel level;
      for (size_t i = 0; i < members.size(); ++i) {
        loss.tensors[i]._set_fw_grad(members[i][member], level.id(), /*is_inplace_op=*/false);
      }
      const auto [value, tangent] = level.unpack(loss.run({}));
      centre = value;
      slopes.push_back(tangent);
    } catch (const c10::NotImplementedError& error) {
      TORCH_CHECK_NOT_IMPLEMENTED(
          !error.msg().starts_with("You must implement the jvp function"),
          "fwdgrad::Estimator: the loss calls a custom Function", custom_functions_in(loss),
          " that has no jvp method, which forward gradients need. ES needs none: use "
          "fwdgrad::Antithetic.");
      TORCH_CHECK_NOT_IMPLEMENTED(false,
                                  "fwdgrad::Estimator: an operator in the loss has no forward-mode "
                                  "derivative. ES needs none: use fwdgrad::Antithetic. LibTorch "
                                  "says: ",
                                  error.msg());
    } catch (const c10::Error& error) {
      TORCH_CHECK_NOT_IMPLEMENTED(
          !error.msg().starts_with("jvp is not implemented for the c++ API of custom Function"),
          "fwdgrad::Estimator: the loss calls a custom Function", custom_functions_in(loss),
          ", and in C++ those have no forward-mode derivative. ES needs none: use "
          "fwdgrad::Antithetic.");
      throw;
    }
  }
  return {.loss = centre, .slopes = at::stack(slopes)};
}

at::Tensor LoopedEvaluator::losses(const Chunk& chunk, const std::vector<double>& steps) {
  const auto members = chunk.formed();
  const SwappedValues swapped(loss.tensors);
  std::vector<at::Tensor> values;
  for (int64_t step = 0; step < std::ssize(steps); ++step) {
    for (int64_t member = 0; member < chunk.members.count; ++member) {
      const int64_t number = chunk.members.first + member;
      for (size_t i = 0; i < members.size(); ++i) {
        swapped.set(i, add_without_bias(swapped.original(i), members[i].narrow(0, member, 1),
                                        steps[step], request.dither(i, number))[0]);
      }
      values.push_back(loss.run({}, Served{.members = {.first = number}, .first_step = step}));
    }
  }
  return at::stack(values).unflatten(0, {std::ssize(steps), -1});
}

}  // namespace fwdgrad::detail
