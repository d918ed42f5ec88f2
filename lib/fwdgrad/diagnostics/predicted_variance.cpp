#include "fwdgrad/diagnostics/predicted_variance.h"

#include <c10/util/accumulate.h>

#include <algorithm>

#include "fwdgrad/theory/variance.h"

namespace fwdgrad::detail {
namespace {

/// S times what low-rank Gaussian noise adds to the variance of full-rank noise.
double low_rank_excess(const Layout& layout, const at::Tensor& r, int64_t factors) {
  const auto parts = layout.split(r);
  double total = 0;
  for (const auto& part : parts) {
    if (const auto own = part.sizes().slice(layout.problem_dims()); own.size() > 1) {
      const auto sides = static_cast<double>(own[0] + c10::multiply_integers(own.slice(1)));
      total +=
          part.square().sum().item<double>() * ((2 * sides) + 2) / static_cast<double>(factors);
    }
  }
  return total;
}

}  // namespace

std::optional<double> predicted_variance(const Task& task, const Variables& variables,
                                         const at::Tensor& r) {
  const auto& options = task.options;
  if (options.normalise) {
    return std::nullopt;
  }
  if (!std::holds_alternative<ControlVariate>(options.guess_use)) {
    return variables.variance(r, 0, 0);
  }
  const RuleTraits rule = task.options.rule->traits();
  const NoiseTraits noise = task.parts.noise->traits();
  const bool mean = rule.averages;
  const bool mean_on_weights = mean && options.perturb == Perturb::kWeights;
  if (std::holds_alternative<Plain>(options.probe) || options.split_batch ||
      !(mean || rule.projects)) {
    return std::nullopt;
  }
  if (!noise.distribution) {
    return mean_on_weights ? task.parts.noise->variance(*task.draw(task.weights), r) : std::nullopt;
  }
  if ((noise.distribution == Distribution::kRademacher && !mean_on_weights) ||
      (noise.rank > 0 && (noise.distribution != Distribution::kGaussian || !mean_on_weights))) {
    return std::nullopt;
  }

  const int64_t dimension = variables.layout().dimension();
  const auto moments = theory::fourth_moments(
      {.distribution = mean ? *noise.distribution : Distribution::kOrthogonal,
       .dimension = dimension,
       .population = mean ? options.population : std::min(options.population, dimension)});
  auto variance = variables.variance(r, moments.u, moments.v - moments.w);
  if (variance && noise.rank > 0) {
    *variance +=
        low_rank_excess(task.weights, r, noise.rank) / static_cast<double>(options.population);
  }
  return variance;
}

}  // namespace fwdgrad::detail
