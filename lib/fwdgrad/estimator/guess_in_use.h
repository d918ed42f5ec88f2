// A guess's part in one step: its prediction m, the use that is made of m, and its update.
#pragma once

#include "fwdgrad/estimator/variables.h"

namespace fwdgrad::detail {

class GuessInUse {
 public:
  /// Asks the task's guess for its prediction.
  GuessInUse(const Task& task, Variables& variables);

  /// m: `[..., D]`.
  [[nodiscard]] const at::Tensor& value() const { return feedback_.guess; }

  /// Whether the use or the guess needs slopes along random directions.
  [[nodiscard]] bool needs_population() const;

  /// Keeps what the population showed, as `GuessFeedback` describes it.
  void observe(Measurement measured, at::Tensor plain, at::Tensor residual);

  /// Returns the estimate, and lets the guess learn. `corrected` is the estimate that m gives as a
  /// control variate. Any other use makes its own.
  Estimate finish(const at::Tensor& corrected = {});

 private:
  /// The estimate of a use other than `ControlVariate`.
  at::Tensor follow();
  Measurement measure_along(const at::Tensor& direction, Stencil stencil);

  const Task& task_;
  Variables& variables_;
  GuessContext context_;
  GuessFeedback feedback_;
  Measurement measured_;
  at::Tensor guess_slope_;
  at::Tensor curvature_;
};

}  // namespace fwdgrad::detail
