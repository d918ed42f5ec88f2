#include "fwdgrad/optim/lean_es.h"

#include <unordered_map>

#include "fwdgrad/backends/torch/script.h"
#include "fwdgrad/estimator/lean_instrument.h"
#include "fwdgrad/estimator/rules.h"

namespace fwdgrad::optim {
namespace {

constexpr std::string_view kLeanEsName = "fwdgrad::optim::LeanES";

EstimatorOptions lean(EstimatorOptions options) {
  if (std::holds_alternative<Dual>(options.probe)) {
    options.probe = Antithetic{};
  }
  const bool entrywise = options.distribution == Distribution::kGaussian ||
                         options.distribution == Distribution::kRademacher;
  TORCH_CHECK_VALUE(
      entrywise && options.rank == 0 && options.perturb == Perturb::kWeights && !options.guess &&
          !options.guide && options.problem_dims == 0 && options.batched &&
          (options.backend == Backend::kAuto || options.backend == Backend::kTorch) &&
          (std::holds_alternative<MeanOfSlopes>(options.rule) ||
           std::holds_alternative<CentredRanks>(options.rule)),
      kLeanEsName,
      ": of the estimator's options it takes the population, the probe, the seed, Gaussian or "
      "Rademacher noise, and CentredRanks. For the others, use an Estimator.");
  return options;
}

const LeanESOptions& lean_options_of(const torch::optim::OptimizerParamGroup& group) {
  const auto& options = dynamic_cast<const LeanESOptions&>(group.options());
  TORCH_CHECK_VALUE(options.momentum() == 0, kLeanEsName,
                    ": momentum needs a copy of the weights. Use an Estimator with SGD.");
  return options;
}

}  // namespace

LeanES::LeanES(const torch::nn::Module& module, const LeanESOptions& options,
               const EstimatorOptions& estimator)
    : EstimatingSGD(kLeanEsName, module.parameters(), options, Estimator(module, lean(estimator))) {
}

LeanES::LeanES(const torch::jit::Module& module, const LeanESOptions& options,
               const EstimatorOptions& estimator)
    : EstimatingSGD(kLeanEsName, detail::parameters_of(module), options,
                    Estimator(module, lean(estimator))) {}

LeanES::LeanES(std::vector<at::Tensor> parameters, const LeanESOptions& options,
               const EstimatorOptions& estimator)
    : LeanES({torch::optim::OptimizerParamGroup(std::move(parameters))}, options, estimator) {}

LeanES::LeanES(const std::vector<torch::optim::OptimizerParamGroup>& groups,
               const LeanESOptions& defaults, const EstimatorOptions& estimator)
    : EstimatingSGD(kLeanEsName, groups, defaults, lean(estimator)) {}

Estimate LeanES::move_along(Estimator& estimator, const Objective& objective) {
  const at::NoGradGuard no_graph;
  std::unordered_map<const c10::TensorImpl*, const LeanESOptions*> options;
  for (const auto& group : param_groups()) {
    for (const auto& parameter : group.params()) {
      options[parameter.unsafeGetTensorImpl()] = &lean_options_of(group);
    }
  }

  Estimate result;
  detail::on_all_ranks(estimator.options().sharding, [&] {
    const auto task = detail::Task::of(estimator, objective);
    detail::LeanInstrument instrument(task);
    const auto [measured, coefficients] = detail::weigh(instrument);
    result = instrument.finish({}, measured.loss, measured.slopes);
    for (size_t i = 0; i < task.parameters.size(); ++i) {
      const LeanESOptions& own = *options.at(task.parameters[i].unsafeGetTensorImpl());
      if (own.lr() != 0) {
        instrument.descend(i, coefficients, own.lr(), own.weight_decay());
      }
    }
  });
  estimator.set_step(estimator.step() + 1);
  return result;
}

}  // namespace fwdgrad::optim
