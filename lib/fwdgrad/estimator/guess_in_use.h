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
  void observe(const WeightedSum& sum, at::Tensor plain, at::Tensor residual);

  /// Returns the estimate, and lets the guess learn.
  Estimate finish();

 private:
  /// The estimate of a use other than `ControlVariate`.
  at::Tensor follow();
  Measurement measure_along(const at::Tensor& direction, Stencil stencil);

  const Task& task_;
  Variables& variables_;
  GuessContext context_;
  GuessFeedback feedback_;
  Measurement measured_;
  /// The guess's own part of the estimate.
  Estimate known_;
};

}  // namespace fwdgrad::detail
