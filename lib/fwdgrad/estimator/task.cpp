#include "fwdgrad/estimator/task.h"

#include <c10/core/InferenceMode.h>

#include "fwdgrad/backends/torch/script.h"
#include "fwdgrad/estimator/estimator.h"

namespace fwdgrad::detail {

Task Task::of(const Estimator& estimator) {
  const auto& options = estimator.options_;
  Task task{.options = options,
            .parameters = estimator.trainable(),
            .buffers = estimator.buffers_,
            .sampler = {.distribution = options.distribution,
                        .population = options.population,
                        .key = directions_key(options.seed, estimator.step_),
                        .rank = options.rank}};
  if (options.guide) {
    const Layout layout = task.weights();
    auto shape = layout.problems;
    shape.insert(shape.begin(), 0);
    shape.push_back(layout.dimension());
    const auto none = task.parameters.front().new_empty(shape, layout.working_dtype());
    const auto& kept = estimator.surrogates_.defined() ? estimator.surrogates_ : none;
    TORCH_CHECK_VALUE(kept.sizes().slice(1) == none.sizes().slice(1),
                      "fwdgrad::Estimator: the guide's surrogates have shape ",
                      kept.sizes().slice(1), ", but the trainable parameters need ",
                      none.sizes().slice(1), ". Other trainable parameters need a new estimator.");
    task.sampler.guide = Subspace::spanning(kept.to(none), options.guide->mix);
  }
  return task;
}

Task Task::of(const Estimator& estimator, const Objective& objective) {
  TORCH_CHECK(!c10::InferenceMode::is_enabled(),
              "fwdgrad::Estimator: cannot run under InferenceMode, which drops tangents. Use "
              "NoGradGuard.");
  if (estimator.script_) {
    forget_optimised_graphs(*estimator.script_);
  }
  Task task = of(estimator);
  task.loss = &objective.loss_;
  task.perceptron = objective.perceptron_.get();
  task.readout = objective.readout_.get();
  return task;
}

}  // namespace fwdgrad::detail
