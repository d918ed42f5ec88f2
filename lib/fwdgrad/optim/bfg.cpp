#include "fwdgrad/optim/bfg.h"

#include <torch/nn/module.h>

namespace fwdgrad::optim {
namespace {

EstimatorOptions along_guess(EstimatorOptions options) {
  TORCH_CHECK_VALUE(options.guess, detail::kBfgName,
                    ": the estimator's options must hold a guess.");
  TORCH_CHECK_VALUE(!std::holds_alternative<GuessAlone>(options.guess_use), detail::kBfgName,
                    ": it measures a slope along the guess. For GuessAlone, use an Estimator.");
  if (std::holds_alternative<ControlVariate>(options.guess_use)) {
    options.guess_use = AlongGuess{};
  }
  return options;
}

}  // namespace

BFG::BFG(const torch::nn::Module& module, const BFGOptions& options,
         const EstimatorOptions& estimator)
    : CheckedOptimizer(module.parameters(), options), estimator_(module, along_guess(estimator)) {}

BFG::BFG(std::vector<at::Tensor> parameters, const BFGOptions& options,
         const EstimatorOptions& estimator)
    : CheckedOptimizer(std::move(parameters), options),
      estimator_(all_parameters(), along_guess(estimator)) {}

BFG::BFG(const std::vector<torch::optim::OptimizerParamGroup>& groups, const BFGOptions& defaults,
         const EstimatorOptions& estimator)
    : CheckedOptimizer(groups, defaults), estimator_(all_parameters(), along_guess(estimator)) {}

at::Tensor BFG::step(LossClosure closure) {
  TORCH_CHECK_VALUE(closure, detail::kBfgName, ": step needs a closure that returns the loss.");
  // An Mlp's objective would lose its layers inside another closure.
  const auto* objective = closure.target<Objective>();
  return (objective != nullptr ? descend(*objective) : descend(std::move(closure))).loss;
}

Estimate BFG::descend(const Objective& objective) {
  TORCH_CHECK_VALUE(all_parameters().size() == tensors_, detail::kBfgName,
                    ": one guess spans all parameters, so none can be added after construction.");
  zero_grad();
  Estimate estimate = estimator_.backward(objective);
  torch::optim::SGD::step();
  return estimate;
}

void BFG::save(torch::serialize::OutputArchive& archive) const {
  CheckedOptimizer::save(archive);
  torch::serialize::OutputArchive nested(archive.compilation_unit());
  estimator_.save(nested);
  archive.write("fwdgrad_estimator", nested);
}

void BFG::load(torch::serialize::InputArchive& archive) {
  detail::header_of(detail::kBfgName, *this).check(archive);
  torch::serialize::InputArchive nested;
  archive.read("fwdgrad_estimator", nested);
  estimator_.load(nested);
  CheckedOptimizer::load(archive);
}

std::vector<at::Tensor> BFG::all_parameters() const {
  std::vector<at::Tensor> tensors;
  for (const auto& group : param_groups()) {
    tensors.insert(tensors.end(), group.params().begin(), group.params().end());
  }
  return tensors;
}

}  // namespace fwdgrad::optim
