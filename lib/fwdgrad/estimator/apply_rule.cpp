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

/// Whether the directions can be summed a block at a time, with nothing held in between.
bool sums_lazily(const Request& request) {
  const Sampler* sampler = Sampler::of(*request.directions);
  return request.lean && sampler != nullptr && has_independent_entries(sampler->distribution);
}

/// Returns the mean of slopes times directions over the members that did not fail, in the shapes of
/// the perturbed tensors.
std::vector<at::Tensor> lifted_mean(const Request& request, const Measurement& measured) {
  auto means = measured.sums;
  if (measured.reduction) {
    const Key key = Sampler::of(*request.directions)->key.fold(Purpose::kResidual);
    means = measured.reduction->lift(measured.sums, measured.slopes, key);
  }
  auto count = divisor_of(measured.slopes);
  for (size_t place = 0; place < means.size(); ++place) {
    at::Tensor& sum = means[place];
    count = count.to(sum.scalar_type());
    const auto divisor = count.dim() == 0 ? count : per_problem(count, sum);
    // Dividing a lifted sum in place spares a large copy. But a guess reads the measured sums
    // later, and a view with gaps must not become a gradient.
    const bool in_place =
        !sum.is_alias_of(measured.sums[place]) && sum.is_non_overlapping_and_dense();
    sum = in_place ? sum.div_(divisor) : sum.div(divisor);
  }
  return means;
}

}  // namespace

WeightedSum apply_rule(const Task& task, const Request& request,
                       std::unique_ptr<Measurer> measurer) {
  const RuleTraits rule = task.options.rule->traits();
  const Directions& directions = *request.directions;
  const bool sums_at_once = rule.averages && !sums_lazily(request);
  measurer = sharded(std::move(measurer), task.ranks);
  WeightedSum result{.measured = measurer->measure(request.everyone(), sums_at_once)};
  if (request.outputs) {
    result.measured = task.readout->through_loss(result.measured);
  }

  const bool is_own_mean = task.options.rule.target<MeanOfSlopes>() != nullptr;
  if (!sums_at_once || !is_own_mean) {
    const Readings readings = request.readings(result.measured);
    result.coefficients = coefficients_for(task, readings);
    if (rule.averages && !is_own_mean) {
      check_averages(task, readings, result.coefficients);
    }
  }

  if (sums_lazily(request)) {
    for (const auto& noise : directions.chunk(request.everyone(), /*lazily=*/true).parts) {
      result.gradients.push_back(noise->sum(result.coefficients.movedim(-1, 0)));
    }
    return result;
  }
  auto sums = sums_at_once
                  ? lifted_mean(request, result.measured)
                  : measurer->combine(request.everyone(), result.coefficients.movedim(-1, 0));
  if (!rule.projects && !rule.needs_curvature) {
    sums = directions.rescale(std::move(sums));
    check_fit("fwdgrad::Directions::rescale", sums, directions.layout());
  }
  result.gradients = LazyTensor::of(sums);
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
