// The variables are what the directions perturb: the weights, or offsets to the layers' outputs.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "fwdgrad/core/guess.h"
#include "fwdgrad/estimator/estimate.h"
#include "fwdgrad/estimator/task.h"

namespace fwdgrad::detail {

/// Serves one step. However often the loss is measured, its state and random numbers advance
/// once. The task must outlive the variables, and they must outlive what they return.
class Variables {
 public:
  virtual ~Variables() = default;

  [[nodiscard]] virtual const Layout& layout() const = 0;

  /// What a guess may look at.
  virtual GuessContext context() = 0;

  virtual std::unique_ptr<Measurer> measurer(Request request) = 0;

  /// Ends the step. Given the gradient in the variables, it returns an estimate that holds the
  /// gradient in the parameters, and says which backend ran and how. It need hold the loss only if
  /// that is not the measured one.
  virtual Estimate finish(std::vector<at::Tensor> gradients, const Measurement& measured) = 0;

  /// The variance of `Estimate::dense()` if each problem's estimate in the variables has the
  /// covariance u |r|^2 I + v r r^T, or nothing if that is not known.
  [[nodiscard]] virtual std::optional<double> variance(const at::Tensor& /*r*/, double /*u*/,
                                                       double /*v*/) const {
    return std::nullopt;
  }
};

/// Ends a step. From the gradient in the variables, and what was measured, it makes the estimate.
Estimate conclude(const Task& task, Variables& variables, std::vector<at::Tensor> gradients,
                  const Measurement& measured);

/// Tells a model that listens what the options asked for and the estimate could not do.
void warn_of_fallbacks(const Model& model, const Estimate& estimate, bool batched);

/// Chooses the variables and the backend, from the task's options and its objective.
std::unique_ptr<Variables> variables_for(const Task& task);

/// Throws if the options can do with no other backend than the fused one, which `obstacle` rules
/// out.
void refuse_if_fused_is_needed(const EstimatorOptions& options, const char* obstacle);

/// Returns `step()`. It starts again if the loss turns out to write to a parameter, or if
/// activations can be perturbed only in the basic layers.
template <typename Step>
auto with_restarts(Model& model, const Step& step) {
  model.needs_basic_layers = false;
  try {
    return minding_weight_writes(model, step);
  } catch (const std::exception&) {
    if (!model.needs_basic_layers) {
      throw;
    }
  }
  return minding_weight_writes(model, step);
}

/// Returns what `use` makes of `variables_for(task)`.
template <typename Use>
auto with_variables(const Task& task, const Use& use) {
  return with_restarts(*task.model, [&] { return use(*variables_for(task)); });
}

/// The weights, on the torch backend unless `fused`. Even then a closure takes the fused backend
/// only if a run proves it to be a perceptron, and its parameters must be shaped like one's.
std::unique_ptr<Variables> weight_variables(const Task& task, bool fused);

/// The outputs of any closure's layers, on the torch backend.
std::unique_ptr<Variables> layer_variables(const Task& task);

/// The outputs of a perceptron's units, on the fused backend.
std::unique_ptr<Variables> unit_variables(const Task& task);

}  // namespace fwdgrad::detail
