#include "fwdgrad/diagnostics/predicted_variance.h"

#include <ATen/TensorOperators.h>
#include <c10/util/accumulate.h>

#include <algorithm>

#include "fwdgrad/theory/variance.h"

namespace fwdgrad::detail {
namespace {

/// S times what low-rank Gaussian noise adds to the variance of full-rank noise.
double low_rank_excess(const Layout& layout, const at::Tensor& r, int64_t rank) {
  const auto parts = layout.split(r);
  double total = 0;
  for (const auto& part : parts) {
    if (const auto own = part.sizes().slice(layout.problem_dims()); own.size() > 1) {
      const auto sides = static_cast<double>(own[0] + c10::multiply_integers(own.slice(1)));
      total += part.square().sum().item<double>() * ((2 * sides) + 2) / static_cast<double>(rank);
    }
  }
  return total;
}

/// S times the variance of guided Gaussian noise, whose covariance C has the trace D.
double guided_variance(const Guide& guide, const Subspace& subspace, const at::Tensor& g) {
  const auto dot = [](const at::Tensor& a, const at::Tensor& b) { return (a * b).sum(-1, true); };
  const auto dimension = static_cast<double>(g.size(-1));
  const auto shaped = (subspace.outside * g) + (subspace.inside * subspace.project(g));
  if (!guide.unbiased) {
    const double scale = guide.scale / dimension;
    return scale * scale *
           ((dimension * dot(g, shaped)) + dot(shaped, shaped)).sum().item<double>();
  }
  const auto rank = dot(subspace.basis, subspace.basis).sum(0);
  const auto inverse_trace =
      ((dimension - rank) / subspace.outside) + (rank / (subspace.outside + subspace.inside));
  return ((inverse_trace * dot(g, shaped)) + dot(g, g)).sum().item<double>();
}

}  // namespace

std::optional<double> predicted_variance(const Instrument& instrument, const at::Tensor& r) {
  const auto& options = instrument.task().options;
  if (!std::holds_alternative<ControlVariate>(options.guess_use)) {
    return instrument.variance(r, 0, 0);
  }
  const bool mean = std::holds_alternative<MeanOfSlopes>(options.rule);
  const bool gaussian = options.distribution == Distribution::kGaussian;
  const bool signs = options.distribution == Distribution::kRademacher;
  const bool known_rule = mean || std::holds_alternative<Projection>(options.rule);
  const bool known_noise = !signs || (mean && options.perturb == Perturb::kWeights);
  if (std::holds_alternative<Plain>(options.probe) || options.split_batch || !known_rule ||
      !known_noise) {
    return std::nullopt;
  }

  const auto population = static_cast<double>(options.population);
  const auto& subspace = instrument.task().sampler.guide;
  if (options.guide && subspace) {
    return gaussian && options.rank == 0
               ? std::optional(guided_variance(*options.guide, *subspace, r) / population)
               : std::nullopt;
  }

  const int64_t dimension = instrument.layout().dimension();
  const auto moments = theory::fourth_moments(
      {.distribution = mean ? options.distribution : Distribution::kOrthogonal,
       .dimension = dimension,
       .population = mean ? options.population : std::min(options.population, dimension)});
  const auto full_rank = instrument.variance(r, moments.u, moments.v - moments.w);
  if (options.rank == 0) {
    return full_rank;
  }
  if (!full_rank || !gaussian || !mean) {
    return std::nullopt;
  }
  return *full_rank + (low_rank_excess(instrument.layout(), r, options.rank) / population);
}

}  // namespace fwdgrad::detail
