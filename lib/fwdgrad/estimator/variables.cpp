#include "fwdgrad/estimator/variables.h"

#include "fwdgrad/estimator/sigma.h"
#include "fwdgrad/fused/recogniser.h"
#include "fwdgrad/runtime/own_arithmetic.h"

namespace fwdgrad::detail {
namespace {

bool uses_fused_features(const EstimatorOptions& options) {
  return options.perturb == Perturb::kRange || options.perturb == Perturb::kTranspose ||
         options.split_batch;
}

/// Returns why the fused backend does not answer an Mlp's objective, or null if it does.
const char* mlp_obstacle(const Task& task) {
  const PerceptronBatch* batch = task.perceptron;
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
  if (task.options.whitening != 0 || task.parts.head != HeadUse::kNone) {
    return "it has neither whitening nor HeadBackpropGuess";
  }
  if (task.options.problem_dims > 0) {
    return "an Mlp is one problem, but problem_dims is not 0";
  }
  const auto dtype = batch->inputs.scalar_type();
  return dtype == at::kFloat || dtype == at::kDouble ? nullptr
                                                     : "the Mlp is neither float32 nor float64";
}

/// Returns why a closure is not even tried as a perceptron, or null if it is.
const char* closure_obstacle(const Task& task) {
  const auto& options = task.options;
  if (options.perturb != Perturb::kWeights) {
    return "a closure hides the layers; pass mlp->cross_entropy(inputs, labels)";
  }
  if (options.backend != Backend::kAuto && options.backend != Backend::kFused) {
    return "the options ask for another";
  }
  if (!options.batched || task.model->habits.reads_unseen || options.problem_dims > 0) {
    return "a closure needs `batched` on and problem_dims 0 to be taken for a perceptron";
  }
  if (!shaped_like_perceptron(task.parameters) ||
      OwnArithmetic::callers_autocast(task.weights.device)) {
    return "the closure's trainable parameters are not a perceptron's weights and biases, in "
           "float32 or float64 without autocast";
  }
  return nullptr;
}

}  // namespace

double Variables::size() { return typical_size(context().position); }

void refuse_if_fused_is_needed(const EstimatorOptions& options, const char* obstacle) {
  TORCH_CHECK_VALUE(
      !uses_fused_features(options),
      "fwdgrad::Estimator: kRange, kTranspose and split_batch need the fused backend, but ",
      obstacle, ".");
  TORCH_CHECK_VALUE(options.backend != Backend::kFused,
                    "fwdgrad::Estimator: the fused backend does not apply: ", obstacle,
                    ". Backend::kAuto falls back to the torch backend.");
}

Estimate conclude(const Task& task, Variables& variables, const WeightedSum& sum,
                  Estimate estimate) {
  estimate.loss = sum.measured.loss;
  estimate.slopes = sum.measured.slopes.movedim(0, -1);
  estimate.coefficients = sum.coefficients;
  estimate.loop_reason = sum.measured.loop_reason;
  estimate.sigma = sigma_of(task.options.probe);
  estimate.resolution = task.resolution();
  GradientWriter writer(task, variables.padding(), estimate);
  variables.finish(sum, writer, estimate);
  writer.finish();
  return estimate;
}

void warn_of_loop(const Task& task, const std::string& loop_reason) {
  if (task.options.batched && !task.rates && !loop_reason.empty()) {
    task.model->warn(
        "fwdgrad::Estimator: the members were evaluated one at a time, which is slower. Set "
        "`batched` false to accept that. The reason is that " +
        loop_reason);
  }
}

std::unique_ptr<Variables> variables_for(const Task& task, LossRunner& runner) {
  const auto& options = task.options;
  const char* obstacle = task.perceptron != nullptr ? mlp_obstacle(task) : closure_obstacle(task);
  // The fused kernels hold many members at once, so a lean step takes them only on demand.
  const bool fused = obstacle == nullptr && (!task.rates || options.backend == Backend::kFused ||
                                             uses_fused_features(options));
  if (obstacle != nullptr) {
    refuse_if_fused_is_needed(options, obstacle);
  }
  if (fused && task.perceptron != nullptr) {
    task.perceptron->check();  // The objective shares its tensors, which may have changed.
  }
  if (options.perturb == Perturb::kWeights) {
    return weight_variables(task, runner, fused);
  }
  return fused ? unit_variables(task) : layer_variables(task, runner);
}

}  // namespace fwdgrad::detail
