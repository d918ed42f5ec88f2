#include "fwdgrad/theory/variance.h"

#include "fwdgrad/theory/require.h"

namespace fwdgrad::theory {

FourthMoments fourth_moments(const Sampling& sampling) {
  const auto [distribution, dimension, population] = sampling;
  detail::require(dimension >= 1, "the dimension must be at least 1, but is ", dimension);
  detail::require(population >= 1, "the population must be at least 1, but is ", population);
  const auto d = static_cast<double>(dimension);
  const auto s = static_cast<double>(population);
  if (distribution == Distribution::kGaussian || distribution == Distribution::kRademacher) {
    return {.u = 1 / s, .v = 1 / s, .w = distribution == Distribution::kRademacher ? 2 / s : 0};
  }

  double k = 1 / (s * (d + 2));
  if (distribution == Distribution::kOrthogonal) {
    detail::require(population <= dimension, "there are at most ", dimension,
                    " orthogonal directions in ", dimension, " dimensions, but the population is ",
                    population);
    k = population == dimension ? 0 : k * (d - s) / (d - 1);
  }
  return {.u = d * k, .v = (d - 2) * k, .w = 0};
}

double variance_constant(const Sampling& sampling, std::optional<int64_t> intrinsic_dimension) {
  const auto [u, v, w] = fourth_moments(sampling);
  const int64_t curved = intrinsic_dimension.value_or(sampling.dimension);
  detail::require(curved >= 1 && curved <= sampling.dimension,
                  "the intrinsic dimension must be from 1 to the dimension, ", sampling.dimension,
                  ", but is ", curved);
  return (u * static_cast<double>(curved)) + (v - w);
}

}  // namespace fwdgrad::theory
