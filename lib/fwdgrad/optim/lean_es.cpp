#include "fwdgrad/optim/lean_es.h"

#include "fwdgrad/optim/steps.h"
#include "fwdgrad/trace/script.h"

namespace fwdgrad {
namespace {

constexpr std::string_view kLeanEsName = "fwdgrad::optim::LeanES";

}  // namespace

EstimatorOptions detail::lean_es_options(EstimatorOptions options) {
  if (options.perturb == Perturb::kWeights && std::holds_alternative<DefaultProbe>(options.probe)) {
    options.probe = Antithetic{};
  }
  return options;
}

namespace optim {

LeanES::LeanES(const torch::nn::Module& module, const LeanESOptions& options,
               const EstimatorOptions& estimator)
    : EstimatingSGD(kLeanEsName, module.parameters(), options,
                    Estimator(module, detail::lean_es_options(estimator))) {}

LeanES::LeanES(const torch::jit::Module& module, const LeanESOptions& options,
               const EstimatorOptions& estimator)
    : EstimatingSGD(kLeanEsName, detail::parameters_of(module), options,
                    Estimator(module, detail::lean_es_options(estimator))) {}

LeanES::LeanES(std::vector<at::Tensor> parameters, const LeanESOptions& options,
               const EstimatorOptions& estimator)
    : LeanES({torch::optim::OptimizerParamGroup(std::move(parameters))}, options, estimator) {}

LeanES::LeanES(const std::vector<torch::optim::OptimizerParamGroup>& groups,
               const LeanESOptions& defaults, const EstimatorOptions& estimator)
    : EstimatingSGD(kLeanEsName, groups, defaults, detail::lean_es_options(estimator)) {}

Candidates LeanES::ask() { return with_rates().ask(); }

Estimate LeanES::tell(const Candidates& candidates, const at::Tensor& losses) {
  return with_rates().tell(candidates, losses);
}

Estimate LeanES::tell(const Candidates& candidates, const std::vector<double>& losses) {
  return with_rates().tell(candidates, losses);
}

Estimate LeanES::move_along(Estimator& /*estimator*/, const Objective& objective) {
  return with_rates().estimate(objective);
}

Estimator& LeanES::with_rates() {
  refuse_added_parameters();
  detail::LeanRates rates;
  for (const auto& group : param_groups()) {
    const auto& options = dynamic_cast<const LeanESOptions&>(group.options());
    TORCH_CHECK_VALUE(options.momentum() == 0, kLeanEsName,
                      ": momentum needs a copy of the weights. Use an Estimator with SGD.");
    for (const auto& parameter : group.params()) {
      rates[parameter.unsafeGetTensorImpl()] = {.rate = options.lr(),
                                                .weight_decay = options.weight_decay()};
    }
  }
  estimator().make_lean(std::move(rates));
  return estimator();
}

}  // namespace optim
}  // namespace fwdgrad
