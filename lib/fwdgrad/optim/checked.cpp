#include "fwdgrad/optim/checked.h"

#include <cmath>
#include <string>
#include <typeinfo>

namespace fwdgrad::detail {

std::vector<at::Tensor> parameters_of(const torch::optim::Optimizer& optimizer) {
  std::vector<at::Tensor> tensors;
  for (const auto& group : optimizer.param_groups()) {
    std::ranges::copy(group.params(), std::back_inserter(tensors));
  }
  return tensors;
}

ArchiveHeader header_of(std::string_view name, const torch::optim::Optimizer& optimizer) {
  std::vector<std::string> groups;
  for (const auto& group : optimizer.param_groups()) {
    groups.push_back(describe_shapes(group.params()));
  }
  return {.name = name, .shapes = c10::Join(" ", groups)};
}

Objective objective_of(std::string_view name, torch::optim::Optimizer::LossClosure closure) {
  TORCH_CHECK_VALUE(closure, name, ": step needs a closure that returns the loss.");
  // An objective that was wrapped in a second closure would no longer show its layers or outputs.
  const auto* objective = closure.target<Objective>();
  return objective != nullptr ? *objective : Objective(std::move(closure));
}

void check_no_overlap(std::string_view name, const torch::optim::Optimizer& optimizer,
                      at::TensorList parameters) {
  auto all = parameters_of(optimizer);
  all.insert(all.end(), parameters.begin(), parameters.end());
  TORCH_CHECK_VALUE(distinct(all).size() == all.size(), name, ": group ",
                    optimizer.param_groups().size(),
                    " has a weight that is also in an earlier group, as a tied weight may be. List "
                    "it in one group.");
}

void check_learning_rate(std::string_view name, double rate) {
  TORCH_CHECK_VALUE(std::isfinite(rate) && rate >= 0, name,
                    ": the learning rate must be finite and not negative, but is ", rate, ".");
}

void check_group_options(std::string_view name, const torch::optim::OptimizerOptions& options,
                         const torch::optim::OptimizerOptions& defaults) {
  TORCH_CHECK_VALUE(typeid(options) == typeid(defaults), name, ": a group's options must be ",
                    c10::demangle(typeid(defaults).name()), ", but are ",
                    c10::demangle(typeid(options).name()), ".");
  check_learning_rate(name, options.get_lr());
}

}  // namespace fwdgrad::detail
