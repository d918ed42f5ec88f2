#include "fwdgrad/optim/lean_es.h"

#include <unordered_map>

#include "fwdgrad/backends/torch/lean.h"
#include "fwdgrad/backends/torch/script.h"
#include "fwdgrad/distributed/sharded.h"
#include "fwdgrad/estimator/apply_rule.h"
#include "fwdgrad/noise/sampler.h"

namespace fwdgrad::optim {
namespace {

constexpr std::string_view kLeanEsName = "fwdgrad::optim::LeanES";

EstimatorOptions lean(EstimatorOptions options) {
  if (std::holds_alternative<Dual>(options.probe)) {
    options.probe = Antithetic{};
  }
  const auto parts = detail::Parts::of(options);
  const NoiseTraits noise = parts.noise->traits();
  const RuleTraits rule = parts.rule->traits();
  const bool entrywise = noise.distribution && noise.rank == 0 && parts.learner() == nullptr &&
                         detail::has_independent_entries(*noise.distribution);
  TORCH_CHECK_VALUE(
      entrywise && !rule.projects && !rule.needs_curvature && !options.guess &&
          options.perturb == Perturb::kWeights && options.problem_dims == 0 && options.batched &&
          (options.backend == Backend::kAuto || options.backend == Backend::kTorch),
      kLeanEsName,
      ": of the estimator's options it takes the population, the probe, the seed, Gaussian or "
      "Rademacher noise, and a rule that reads only slopes and losses. For the others, use an "
      "Estimator.");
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
    const auto request = task.request(task.draw(task.weights));
    detail::LossRunner runner(*task.loss, task.buffers, task.weights.device);
    const detail::Probed loss{
        .runner = runner, .closure = std::cref(*task.loss), .tensors = task.parameters};
    const auto measurer = detail::sharded(detail::lean_measurer(request, loss), task.ranks);
    const auto measured = measurer->measure(request.everyone(), /*with_sums=*/false);
    const auto coefficients = detail::coefficients_for(task, request.readings(measured));
    runner.commit();
    result.loss = measured.loss;
    result.slopes = measured.slopes;
    result.loop_reason = measured.loop_reason;
    for (size_t i = 0; i < task.parameters.size(); ++i) {
      const LeanESOptions& own = *options.at(task.parameters[i].unsafeGetTensorImpl());
      if (own.lr() != 0) {
        detail::lean_descend(task.parameters[i], i, *request.directions, coefficients, own.lr(),
                             own.weight_decay());
      }
    }
  });
  estimator.set_step(estimator.step() + 1);
  return result;
}

}  // namespace fwdgrad::optim
