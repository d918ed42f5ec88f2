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
    if (binade * detail::epsilon_of(dtype) > 2 * resolution.sigma) {
      places.push_back(place);
    }
  }
  return places;
}

}  // namespace fwdgrad
