#include "fwdgrad/optim/lean_es.h"

#include "fwdgrad/distributed/sharded.h"
#include "fwdgrad/estimator/apply_rule.h"
#include "fwdgrad/estimator/variables.h"
#include "fwdgrad/noise/sampler.h"
#include "fwdgrad/optim/lean_layers.h"
#include "fwdgrad/optim/steps.h"
#include "fwdgrad/run/lean.h"
#include "fwdgrad/runtime/own_arithmetic.h"
#include "fwdgrad/trace/script.h"

namespace fwdgrad {
namespace {

constexpr std::string_view kLeanEsName = "fwdgrad::optim::LeanES";

}  // namespace

namespace detail {
namespace {

Estimate lean_step_on_weights(const Task& task,
                              const std::function<LeanUpdate(size_t)>& update_for) {
  const auto request = task.request(task.draw(task.weights));
  LossRunner runner = task.runner();
  runner.start();
  const Probed loss{.runner = runner, .closure = std::cref(*task.loss), .tensors = task.parameters};
  const auto measured = sharded(lean_measurer(request, loss), task.ranks)
                            ->measure(request.everyone(), /*with_sums=*/false);
  const auto coefficients = coefficients_for(task, request.readings(measured));
  const auto any_finite = measured.losses.isfinite().any();
  runner.commit(measured.slopes);
  for (size_t i = 0; i < task.parameters.size(); ++i) {
    LeanUpdate update = update_for(i);
    update.measured = any_finite;
    update.padding_row = runner.padding_row(i);
    lean_descend(task.parameters[i], i, *request.directions, coefficients, std::move(update));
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
  const bool on_weights = options.perturb == Perturb::kWeights;
  if (on_weights && std::holds_alternative<DefaultProbe>(options.probe)) {
    options.probe = Antithetic{};
  }
  const auto parts = Parts::of(options);
  const NoiseTraits noise = parts.noise->traits();
  const RuleTraits rule = options.rule->traits();
  const bool standard = noise.distribution && parts.learner() == nullptr &&
                        has_independent_entries(*noise.distribution);
  TORCH_CHECK_VALUE(
      !backpropagates_head(options) || std::holds_alternative<GuessAlone>(options.guess_use),
      kLeanEsName,
      ": it can only follow a HeadBackpropGuess. Set guess_use to fwdgrad::GuessAlone, or use an "
      "Estimator.");
  TORCH_CHECK_VALUE(
      standard && !(on_weights && std::holds_alternative<Dual>(options.probe)) &&
          !options.split_batch && !rule.projects && !rule.needs_curvature &&
          (!options.guess || backpropagates_head(options)) &&
          (on_weights || options.perturb == Perturb::kActivations) && options.problem_dims == 0 &&
          options.batched &&
          (options.backend == Backend::kAuto || options.backend == Backend::kTorch),
      kLeanEsName,
      ": of the estimator's options it takes the population, the probe, the seed, Gaussian or "
      "Rademacher noise of any rank, a rule that reads only slopes and losses, weights or "
      "activations with any credit and whitening, normalise, and HeadBackpropGuess. For the "
      "others, use an Estimator.");
  return options;
}

Estimate lean_es_step(Estimator& estimator, const Objective& objective, const LeanRates& rates) {
  const OwnArithmetic own_arithmetic;
  Estimate result;
  std::shared_ptr<const Model> model;
  on_all_ranks(estimator.options().sharding, [&] {
    const auto task = Task::of(estimator, objective);
    const auto update_for = [&](size_t place) {
      const LeanRate own = rates.at(task.parameters[place].unsafeGetTensorImpl());
      const Key rounding = task.key.fold(Purpose::kRounding).fold(place).fold(Purpose::kRounding);
      return LeanUpdate{.measured = {},
                        .rate = own.rate,
                        .weight_decay = own.weight_decay,
                        .normalise = task.options.normalise,
                        .dither = {.key = rounding}};
    };
    result = with_restarts(*task.model, [&] {
      return task.options.perturb == Perturb::kWeights ? lean_step_on_weights(task, update_for)
                                                       : lean_step_on_layers(task, update_for);
    });
    model = task.model;
  });
  estimator.set_step(estimator.step() + 1);
  warn_of_fallbacks(*model, result, /*batched=*/false);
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
