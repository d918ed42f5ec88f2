#include "fwdgrad/estimator/step.h"

#include <ATen/TensorOperators.h>

#include "fwdgrad/estimator/guess_in_use.h"
#include "fwdgrad/estimator/noise_state.h"
#include "fwdgrad/estimator/predicted_slopes.h"
#include "fwdgrad/estimator/reduced_guess.h"
#include "fwdgrad/estimator/sigma.h"
#include "fwdgrad/estimator/simulated.h"

namespace fwdgrad::detail {
namespace {

/// Lets the noise learn, and then returns `finish()`. The noise goes first because its update can
/// be undone, and those of the guess, the buffers and the weights cannot.
Estimate teach_noise_then(const Task& task, const Request& request, const WeightedSum& sum,
                          const std::function<Estimate()>& finish) {
  LearningNoise* noise = task.parts.learner();
  if (noise == nullptr || task.rehearsal) {
    return finish();
  }
  const Readings readings = request.readings(sum.measured);
  Estimate estimate;
  undo_on_throw(*noise, [&] {
    noise->update({.readings = readings,
                   .coefficients = sum.coefficients.defined() ? sum.coefficients
                                                              : coefficients_for(task, readings),
                   .estimate = request.directions->layout().join(whole_tensors(sum.gradients))});
    estimate = finish();
  });
  return estimate;
}

/// Returns E^T rule(d), which `sum` holds, and that less E^T rule(E m).
PlainAndResidual dense_with_guess(const Task& task, const Request& request, const WeightedSum& sum,
                                  const at::Tensor& guess) {
  const Layout& layout = request.directions->layout();
  const WeightedSum guessed =
      apply_rule(task, request, predicted_slopes(request, guess, failures_of(sum.measured.slopes)));
  const auto plain = layout.join(whole_tensors(sum.gradients));
  return {.plain = plain, .residual = plain - layout.join(whole_tensors(guessed.gradients))};
}

}  // namespace

void choose_sigma(Task& task, Variables& variables) {
  if (task.chooses_sigma && !task.chosen_sigma.is_settled && task.parts.head != HeadUse::kSource) {
    task.chosen_sigma = measure_sigma(task, variables);
    task.options.probe = with_sigma(task.options.probe, task.chosen_sigma.value);
  }
}

Estimate take_step(Task& task) {
  return task.with_runner([&, before = task.chosen_sigma](LossRunner& runner) {
    task.chosen_sigma = before;  // A step that starts again may have measured the wrong losses.
    // Trace: the variables find out from a plain run what can be perturbed, if they need to.
    const auto variables = variables_for(task, runner);
    choose_sigma(task, *variables);
    return take_step(task, *variables);
  });
}

Estimate take_step(const Task& task, Variables& variables) {
  // Two sources of a gradient use backprop, and so have nothing to draw or to run.
  if (task.options.backend == Backend::kSimulated) {
    return simulated_estimate(task, variables);
  }
  if (const auto known = variables.known_gradient()) {
    return conclude(task, variables, *known);
  }

  // m is predicted before the draw, so that it cannot depend on E.
  std::optional<GuessInUse> guess;
  if (task.options.guess && !guess.emplace(task, variables).needs_population()) {
    return guess->finish();
  }

  // Draw E, run the members, apply the rule and sum: E^T rule(d).
  const Request request = task.request(task.draw(variables.layout()));
  const WeightedSum sum = apply_rule(task, request, variables.measurer(request));
  if (guess) {
    const auto both = sum.measured.reduction
                          ? reduced_with_guess(task, request, sum, guess->value())
                          : dense_with_guess(task, request, sum, guess->value());
    guess->observe(sum, both.plain, both.residual);
  }

  // Write the gradient into the estimate, or into the weights.
  return teach_noise_then(task, request, sum,
                          [&] { return guess ? guess->finish() : conclude(task, variables, sum); });
}

}  // namespace fwdgrad::detail
