#include "fwdgrad/estimator/variables.h"

#include <algorithm>

#include "fwdgrad/backends/perceptron/perceptron_batch.h"

namespace fwdgrad::detail {
namespace {

/// Returns why the fused backend does not answer, or null if it does.
const char* fused_obstacle(const Task& task) {
  const PerceptronBatch* batch = task.perceptron;
  if (batch == nullptr) {
    return "a closure hides the layers; pass mlp->cross_entropy(inputs, labels)";
  }
  for (const auto& parameter : task.parameters) {
    const auto same = [&](const at::Tensor& other) { return other.is_same(parameter); };
    // The objective's inputs are already computed, so nothing upstream of them can be probed.
    TORCH_CHECK_VALUE(std::ranges::any_of(batch->parameters, same),
                      "fwdgrad::Estimator: ", task.model->name_of(parameter),
                      " is not in the Mlp that made this objective, so the loss cannot depend on "
                      "it. To train several modules together, pass a closure that runs them all.");
  }
  if (task.options.backend != Backend::kAuto && task.options.backend != Backend::kFused) {
    return "the options ask for another";
  }
  if (!std::ranges::equal(batch->parameters, task.parameters, &at::Tensor::is_same)) {
    return "the trainable parameters are not all of the Mlp's, in its order";
  }
  if (task.options.problem_dims > 0) {
    return "an Mlp is one problem, but problem_dims is not 0";
  }
  const auto dtype = batch->inputs.scalar_type();
  return dtype == at::kFloat || dtype == at::kDouble ? nullptr
                                                     : "the Mlp is neither float32 nor float64";
}

}  // namespace

Estimate conclude(const Task& task, Variables& variables, std::vector<at::Tensor> gradients,
                  const Measurement& measured) {
  Estimate estimate = variables.finish(std::move(gradients), measured);
  estimate.resolution = task.resolution();
  estimate.gradients = task.weights.cast(std::move(estimate.gradients));
  estimate.loss = estimate.per_example ? measured.loss.mean() : measured.loss;
  estimate.slopes = measured.slopes.movedim(0, -1);
  if (!measured.loop_reason.empty()) {
    estimate.loop_reason = measured.loop_reason;
  }
  return estimate;
}

std::unique_ptr<Variables> variables_for(const Task& task) {
  const auto& options = task.options;
  const bool on_weights = options.perturb == Perturb::kWeights;
  const char* obstacle = fused_obstacle(task);
  if (obstacle == nullptr) {
    task.perceptron->check();  // The objective shares its tensors, which may have changed.
    return on_weights ? weight_variables(task, /*fused=*/true) : unit_variables(task);
  }

  TORCH_CHECK_VALUE(
      (on_weights || options.perturb == Perturb::kActivations) && !options.split_batch,
      "fwdgrad::Estimator: kRange, kTranspose and split_batch need the fused backend, but ",
      obstacle, ".");
  TORCH_CHECK_VALUE(options.backend != Backend::kFused,
                    "fwdgrad::Estimator: the fused backend does not apply: ", obstacle,
                    ". Backend::kAuto falls back to the torch backend.");
  return on_weights ? weight_variables(task, /*fused=*/false) : layer_variables(task);
}

}  // namespace fwdgrad::detail
