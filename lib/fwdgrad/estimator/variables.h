// The variables are what the directions perturb: the weights, or offsets to the layers' outputs.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "fwdgrad/core/guess.h"
#include "fwdgrad/estimator/apply_rule.h"
#include "fwdgrad/estimator/gradient_writer.h"

namespace fwdgrad::detail {

/// Serves one step. However often the loss is measured, its state and random numbers advance once.
/// The task and the runner must outlive the variables, which must outlive what they return.
class Variables {
 public:
  virtual ~Variables() = default;

  [[nodiscard]] virtual const Layout& layout() const = 0;

  /// The root mean square of the variables' values, which bounds a sigma that is measured.
  [[nodiscard]] virtual double size();

  /// What a guess may look at.
  virtual GuessContext context() = 0;

  virtual std::unique_ptr<Measurer> measurer(Request request) = 0;

  /// Returns the gradient in the variables, if the plain run has already given it.
  virtual std::optional<WeightedSum> known_gradient() { return std::nullopt; }

  /// Ends the step. It turns the gradient in the variables into those in the parameters, for the
  /// `writer`, and notes in the `estimate` which backend ran and how.
  virtual void finish(const WeightedSum& sum, GradientWriter& writer, Estimate& estimate) = 0;

  /// The rows that the loss has only read as padding.
  [[nodiscard]] virtual PaddingRows padding() const { return {}; }

  /// The variance of `Estimate::dense()` if each problem's estimate in the variables has the
  /// covariance u |r|^2 I + v r r^T, or nothing if that is not known.
  [[nodiscard]] virtual std::optional<double> variance(const at::Tensor& /*r*/, double /*u*/,
                                                       double /*v*/) const {
    return std::nullopt;
  }
};

/// Ends a step, and completes an `estimate` that may already hold a guess's part.
Estimate conclude(const Task& task, Variables& variables, const WeightedSum& sum,
                  Estimate estimate = {});

/// Tells a model that listens if members ran one at a time, although the options asked otherwise.
void warn_of_loop(const Task& task, const std::string& loop_reason);

/// Chooses the variables and the backend, from the task's options and its objective.
std::unique_ptr<Variables> variables_for(const Task& task, LossRunner& runner);

/// Throws if the options can do with no other backend than the fused one, which `obstacle` rules
/// out.
void refuse_if_fused_is_needed(const EstimatorOptions& options, const char* obstacle);

/// The weights, on the torch backend unless `fused`. Even then a closure takes the fused backend
/// only if a run proves it to be a perceptron, and its parameters must be shaped like one's.
std::unique_ptr<Variables> weight_variables(const Task& task, LossRunner& runner, bool fused);

/// The outputs of any closure's layers, on the torch backend.
std::unique_ptr<Variables> layer_variables(const Task& task, LossRunner& runner);

/// The outputs of a perceptron's units, on the fused backend.
std::unique_ptr<Variables> unit_variables(const Task& task);

}  // namespace fwdgrad::detail
