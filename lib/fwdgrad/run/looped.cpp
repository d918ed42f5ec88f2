#include "fwdgrad/run/looped.h"

#include <ATen/ops/stack.h>
#include <torch/csrc/autograd/function.h>

#include <set>
#include <string>
#include <unordered_set>

#include "fwdgrad/operators/dual_level.h"
#include "fwdgrad/run/swapped_values.h"
#include "fwdgrad/runtime/rounding.h"

namespace fwdgrad::detail {
namespace {

/// LibTorch's error does not say which, so this records the loss's graph and reads their names.
std::string custom_functions_in(const Probed& loss) {
  const at::AutoGradMode recording(true);
  const auto result = loss();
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

Evaluator::Tangents LoopedEvaluator::tangents(at::TensorList members) {
  const SwappedValues swapped(parameters_);
  for (size_t i = 0; i < members.size(); ++i) {
    if (!fills_its_memory(parameters_[i])) {
      swapped.set(i, swapped.original(i).clone());
    }
  }
  at::Tensor loss;
  std::vector<at::Tensor> slopes;
  for (int64_t member = 0; member < members.front().size(0); ++member) {
    try {
      const DualLevel level;
      for (size_t i = 0; i < members.size(); ++i) {
        parameters_[i]._set_fw_grad(members[i][member], level.id(), /*is_inplace_op=*/false);
      }
      const auto [value, tangent] = level.unpack(loss_());
      loss = value;
      slopes.push_back(tangent);
    } catch (const c10::NotImplementedError& error) {
      TORCH_CHECK_NOT_IMPLEMENTED(
          !error.msg().starts_with("You must implement the jvp function"),
          "fwdgrad::Estimator: the loss calls a custom Function", custom_functions_in(loss_),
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
          "fwdgrad::Estimator: the loss calls a custom Function", custom_functions_in(loss_),
          ", and in C++ those have no forward-mode derivative. ES needs none: use "
          "fwdgrad::Antithetic.");
      throw;
    }
  }
  return {.loss = loss, .slopes = at::stack(slopes)};
}

at::Tensor LoopedEvaluator::losses(at::TensorList members, const std::vector<double>& steps) {
  const SwappedValues swapped(parameters_);
  std::vector<at::Tensor> values;
  for (const double step : steps) {
    for (int64_t member = 0; member < members.front().size(0); ++member) {
      for (size_t i = 0; i < members.size(); ++i) {
        const Dither dither{.key = rounding_.fold(i), .first_member = chunk_start + member};
        swapped.set(i, add_without_bias(swapped.original(i), members[i].narrow(0, member, 1), step,
                                        dither)[0]);
      }
      values.push_back(loss_());
    }
  }
  const auto all = at::stack(values);
  lowest_ = lowest_.defined() ? lowest_.minimum(all.amin(0)) : all.amin(0);
  highest_ = highest_.defined() ? highest_.maximum(all.amax(0)) : all.amax(0);
  return all.unflatten(0, {std::ssize(steps), -1});
}

}  // namespace fwdgrad::detail
