// Measures the slopes d along a population's directions E, and returns E^T rule(d).
#pragma once

#include <memory>
#include <vector>

#include "fwdgrad/estimator/task.h"

namespace fwdgrad::detail {

struct WeightedSum {
  Measurement measured{};
  /// E^T rule(d), for each variable. In a lean step, standard noise is summed only as it is read.
  std::vector<LazyTensor> gradients{};
  /// rule(d): `[..., S]`. It may be undefined for the library's own mean, which needs none.
  at::Tensor coefficients{};
};

/// Shares the work among the task's ranks. `measurer` must have been made for `request`.
WeightedSum apply_rule(const Task& task, const Request& request,
                       std::unique_ptr<Measurer> measurer);

/// Returns the coefficients that the task's rule gives, after checking them: `[..., S]`.
at::Tensor coefficients_for(const Task& task, const Readings& readings);

}  // namespace fwdgrad::detail
