// Measures the slopes d along a population's directions E, and returns E^T rule(d).
#pragma once

#include <memory>
#include <vector>

#include "fwdgrad/estimator/task.h"

namespace fwdgrad::detail {

struct Weighed {
  Measurement measured{};
  /// E^T rule(d), a tensor for each variable.
  std::vector<at::Tensor> gradients{};
  /// rule(d): `[..., S]`. It is undefined for the library's own mean, which needs no coefficients.
  at::Tensor coefficients{};
};

/// Shares the work among the task's ranks. `measurer` must have been made for `request`.
Weighed apply_rule(const Task& task, const Request& request, std::unique_ptr<Measurer> measurer);

/// Returns the coefficients that the task's rule gives, after checking them: `[..., S]`.
at::Tensor coefficients_for(const Task& task, const Readings& readings);

}  // namespace fwdgrad::detail
