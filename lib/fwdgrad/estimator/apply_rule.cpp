#include "fwdgrad/estimator/apply_rule.h"

#include "fwdgrad/core/readout.h"
#include "fwdgrad/distributed/sharded.h"
#include "fwdgrad/estimator/agreement.h"
#include "fwdgrad/noise/sampler.h"
#include "fwdgrad/rules/built_in.h"

namespace fwdgrad::detail {
namespace {

/// The estimate of a rule that says it averages is made without its coefficients, so a false claim
/// would replace it by the mean without any sign of that.
void check_averages(const Task& task, const Readings& readings, const at::Tensor& coefficients) {
  const auto mean = MeanOfSlopes::coefficients(readings);
  TORCH_CHECK_VALUE(coefficients.to(mean).allclose(mean, 1e-2, 0), task.options.rule->name(),
                    ": its traits say that it averages, but its coefficients are not the slopes "
                    "over their number.");
}

/// Returns the sums of slopes times directions, in the shapes of the perturbed tensors.
std::vector<at::Tensor> lifted_sums(const Request& request, const Measurement& measured) {
  if (!measured.reduction) {
    return measured.sums;
  }
  const Key key = Sampler::of(*request.directions)->key.fold(Purpose::kResidual);
  return measured.reduction->lift(measured.sums, measured.slopes, key);
}

}  // namespace

Weighed apply_rule(const Task& task, const Request& request, std::unique_ptr<Measurer> measurer) {
  const RuleTraits rule = task.options.rule->traits();
  measurer = sharded(std::move(measurer), task.ranks);
  Weighed result{.measured = measurer->measure(request.everyone(), /*with_sums=*/rule.averages)};
  if (request.outputs) {
    result.measured = task.readout->through_loss(result.measured);
  }

  if (rule.averages) {
    result.gradients = mean_of(lifted_sums(request, result.measured), result.measured.slopes);
    if (task.options.rule.target<MeanOfSlopes>() == nullptr) {
      const Readings readings = request.readings(result.measured);
      result.coefficients = coefficients_for(task, readings);
      check_averages(task, readings, result.coefficients);
    }
  } else {
    result.coefficients = coefficients_for(task, request.readings(result.measured));
    result.gradients = measurer->combine(request.everyone(), result.coefficients.movedim(-1, 0));
  }

  if (!rule.projects && !rule.needs_curvature) {
    result.gradients = request.directions->rescale(std::move(result.gradients));
    check_fit("fwdgrad::Directions::rescale", result.gradients, request.directions->layout());
  }
  return result;
}

at::Tensor coefficients_for(const Task& task, const Readings& readings) {
  const auto& slopes = readings.slopes();
  const auto given = task.options.rule->coefficients(readings);
  TORCH_CHECK_VALUE(given.defined() && given.sizes() == slopes.sizes(), task.options.rule->name(),
                    ": the coefficients must have the slopes' shape, ", slopes.sizes(),
                    ", but have ", given.defined() ? c10::str(given.sizes()) : "none", ".");
  const auto dtype = c10::promoteTypes(slopes.scalar_type(), at::kFloat);
  auto coefficients = usable(given.detach().to(slopes.device(), dtype));
  agree_on_coefficients(task, coefficients);
  return coefficients;
}

}  // namespace fwdgrad::detail
