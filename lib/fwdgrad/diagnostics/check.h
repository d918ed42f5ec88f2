// Whether an estimator measures, on your own model, the slopes that backprop gives.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <optional>
#include <string>
#include <vector>

#include "fwdgrad/estimator/estimator.h"

namespace fwdgrad {

/// Set these by name.
struct CheckOptions {
  /// Gaussian directions for each parameter.
  int64_t directions = 4;
  /// The largest `error` that agrees. Unset, it is 0.25 for ES, for 16 bits and under autocast, and
  /// otherwise 0.01 for float32 and 1e-7 for float64.
  std::optional<double> tolerance{};
};

struct CheckedParameter {
  /// As in the module, or "parameter 2" for the third of a list.
  std::string name;
  /// The length of backprop's gradient in it.
  double gradient_norm = 0;
  /// The root mean square difference of the slopes from backprop's, over `gradient_norm`, or over a
  /// hundredth of the whole gradient's length if that is more. NaN if a slope is not finite.
  double error = 0;
  /// Whether the loss depends on the parameter although every slope is zero, as behind a step
  /// function or `detach()`. Such a parameter cannot learn, and does not agree.
  bool is_flat = false;
  bool agrees = false;
};

struct CheckReport {
  /// The trainable parameters, in order.
  std::vector<CheckedParameter> parameters;

  /// Returns the names of those that do not agree.
  [[nodiscard]] std::vector<std::string> disagreeing() const;
  [[nodiscard]] bool agrees() const { return disagreeing().empty(); }
};

/// Takes the gradient BY BACKPROPAGATION. Then it perturbs one parameter at a time with the
/// estimator's probe, on the torch backend, and compares the slopes. Any ES is checked as
/// `Antithetic` at its sigma, given or measured, and a loss for each example or problem as their
/// sum. A run is the same with and without it. It costs about one estimate for each parameter, and
/// throws where one would.
CheckReport check(const Estimator& estimator, const Objective& objective,
                  const CheckOptions& options = {});

/// Writes a line for each parameter that disagrees, or one to say that all agree.
std::ostream& operator<<(std::ostream& stream, const CheckReport& report);

}  // namespace fwdgrad
