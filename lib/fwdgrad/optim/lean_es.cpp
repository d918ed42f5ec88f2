#include "fwdgrad/optim/lean_es.h"

#include "fwdgrad/backends/torch/script.h"
#include "fwdgrad/backends/tuned/lean.h"
#include "fwdgrad/core/own_arithmetic.h"
#include "fwdgrad/distributed/sharded.h"
#include "fwdgrad/estimator/apply_rule.h"
#include "fwdgrad/noise/sampler.h"
#include "fwdgrad/optim/steps.h"

namespace fwdgrad {
namespace {

constexpr std::string_view kLeanEsName = "fwdgrad::optim::LeanES";

}  // namespace

namespace detail {
namespace {

Estimate lean_step(const Task& task, const LeanRates& rates) {
  const auto request = task.request(task.draw(task.weights));
  LossRunner runner = task.runner();
  runner.start();
  const Probed loss{.runner = runner, .closure = std::cref(*task.loss), .tensors = task.parameters};
  const auto measurer = sharded(lean_measurer(request, loss), task.ranks);
  const auto measured = measurer->measure(request.everyone(), /*with_sums=*/false);
  LeanUpdate update{.coefficients = coefficients_for(task, request.readings(measured)),
                    .measured = measured.losses.isfinite().any()};
  runner.commit(measured.slopes);
  for (size_t i = 0; i < task.parameters.size(); ++i) {
    const LeanRate own = rates.at(task.parameters[i].unsafeGetTensorImpl());
    update.rate = own.rate;
    update.weight_decay = own.weight_decay;
    update.padding_row = runner.padding_row(i);
    if (update.rate != 0) {
      lean_descend(task.parameters[i], i, request, update);
    }
  }
  Estimate result;
  result.loss = measured.loss;
  result.slopes = measured.slopes;
  result.loop_reason = measured.loop_reason;
  result.dense_reasons = measured.dense_reasons;
  result.resolution = task.resolution();
  return result;
}

}  // namespace

EstimatorOptions lean_es_options(EstimatorOptions options) {
  if (std::holds_alternative<Dual>(options.probe)) {
    options.probe = Antithetic{};
  }
  const auto parts = Parts::of(options);
  const NoiseTraits noise = parts.noise->traits();
  const RuleTraits rule = parts.rule->traits();
  const bool standard = noise.distribution && parts.learner() == nullptr &&
                        has_independent_entries(*noise.distribution);
  TORCH_CHECK_VALUE(
      standard && !options.split_batch && !rule.projects && !rule.needs_curvature &&
          !options.guess && options.perturb == Perturb::kWeights && options.problem_dims == 0 &&
          options.batched &&
          (options.backend == Backend::kAuto || options.backend == Backend::kTorch),
      kLeanEsName,
      ": of the estimator's options it takes the population, the probe, the seed, Gaussian or "
      "Rademacher noise of any rank, and a rule that reads only slopes and losses. For the others, "
      "use an Estimator.");
  return options;
}

Estimate lean_es_step(Estimator& estimator, const Objective& objective, const LeanRates& rates) {
  const OwnArithmetic own_arithmetic;
  Estimate result;
  on_all_ranks(estimator.options().sharding, [&] {
    const auto task = Task::of(estimator, objective);
    result = minding_weight_writes(*task.model, [&] { return lean_step(task, rates); });
  });
  estimator.set_step(estimator.step() + 1);
  return result;
}

}  // namespace detail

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

Estimate LeanES::move_along(Estimator& estimator, const Objective& objective) {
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
  return detail::lean_es_step(estimator, objective, rates);
}

}  // namespace optim
}  // namespace fwdgrad
