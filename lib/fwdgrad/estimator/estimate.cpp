#include "fwdgrad/estimator/estimate.h"

#include <cmath>

#include "fwdgrad/runtime/rounding.h"

namespace fwdgrad {

std::vector<size_t> Estimate::unresolved() const {
  std::vector<size_t> places;
  for (size_t place = 0; place < resolution.parameters.size(); ++place) {
    const at::Tensor weights = resolution.parameters[place].detach();
    const auto own = weights.scalar_type();
    const auto dtype = own == at::kFloat ? resolution.autocast.value_or(own) : own;
    const double binade = std::exp2(std::floor(std::log2(weights.abs().max().item<double>())));
    if (binade * detail::epsilon_of(dtype) > 2 * sigma) {
      places.push_back(place);
    }
  }
  return places;
}

bool detail::measured_nothing(const Estimate& estimate) {
  const at::Tensor& slopes = estimate.slopes;
  const bool probed = slopes.numel() > 0 || estimate.guess_slope.defined();
  const at::Tensor& along_guess = probed ? estimate.guess_slope : estimate.loss;
  if (std::isfinite(
          (slopes.numel() > 0 ? slopes : along_guess).as_strided({}, {}).item<double>())) {
    return false;
  }
  const auto any_finite = [](const at::Tensor& values) {
    return values.defined() && values.isfinite().any().item<bool>();
  };
  // A rule of ranks learns from a pair in which one loss failed, although that has no slope. And
  // a guess serves the sound examples although their mean loss fails.
  const auto learned = estimate.gradients.empty() ? estimate.coefficients : estimate.dense();
  return !any_finite(slopes) && !any_finite(along_guess) &&
         !(learned.defined() && learned.any().item<bool>());
}

}  // namespace fwdgrad
