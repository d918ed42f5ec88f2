#include "fwdgrad/optim/bfg.h"

#include "fwdgrad/optim/steps.h"
#include "fwdgrad/trace/script.h"

namespace fwdgrad {
namespace {

constexpr std::string_view kBfgName = "fwdgrad::optim::BFG";

}  // namespace

EstimatorOptions detail::bfg_options(EstimatorOptions options) {
  TORCH_CHECK_VALUE(options.guess, kBfgName, ": the estimator's options must hold a guess.");
  TORCH_CHECK_VALUE(!std::holds_alternative<GuessAlone>(options.guess_use), kBfgName,
                    ": it measures a slope along the guess. For GuessAlone, use an Estimator.");
  if (std::holds_alternative<ControlVariate>(options.guess_use)) {
    options.guess_use = AlongGuess{};
  }
  return options;
}

namespace optim {

BFG::BFG(const torch::nn::Module& module, const BFGOptions& options,
         const EstimatorOptions& estimator)
    : EstimatingSGD(kBfgName, module.parameters(), options,
                    Estimator(module, detail::bfg_options(estimator))) {}

BFG::BFG(const torch::jit::Module& module, const BFGOptions& options,
         const EstimatorOptions& estimator)
    : EstimatingSGD(kBfgName, detail::parameters_of(module), options,
                    Estimator(module, detail::bfg_options(estimator))) {}

BFG::BFG(std::vector<at::Tensor> parameters, const BFGOptions& options,
         const EstimatorOptions& estimator)
    : BFG({torch::optim::OptimizerParamGroup(std::move(parameters))}, options, estimator) {}

BFG::BFG(const std::vector<torch::optim::OptimizerParamGroup>& groups, const BFGOptions& defaults,
         const EstimatorOptions& estimator)
    : EstimatingSGD(kBfgName, groups, defaults, detail::bfg_options(estimator)) {}

Estimate BFG::move_along(Estimator& estimator, const Objective& objective) {
  zero_grad();
  Estimate estimate = estimator.backward(objective);
  // NOLINTNEXTLINE(bugprone-parent-virtual-call): the override is what calls this.
  torch::optim::SGD::step();
  return estimate;
}

}  // namespace optim
}  // namespace fwdgrad
