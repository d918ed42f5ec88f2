#include "fwdgrad/estimator/formula.h"

#include <ATen/TensorOperators.h>

#include "fwdgrad/estimator/apply_rule.h"
#include "fwdgrad/estimator/guess_in_use.h"
#include "fwdgrad/estimator/noise_state.h"
#include "fwdgrad/estimator/predicted_slopes.h"
#include "fwdgrad/estimator/reduced_guess.h"
#include "fwdgrad/estimator/simulated.h"

namespace fwdgrad::detail {
namespace {

/// Lets the noise learn, and then returns `finish()`. The noise goes first because its update can
/// be undone, and those of the guess and the buffers cannot.
Estimate teach_noise_then(const Task& task, const Request& request, const Weighed& plain,
                          const std::function<Estimate()>& finish) {
  LearningNoise* noise = task.parts.learner();
  if (noise == nullptr || task.rehearsal) {
    return finish();
  }
  const Readings readings = request.readings(plain.measured);
  Estimate estimate;
  undo_on_throw(*noise, [&] {
    noise->update({.readings = readings,
                   .coefficients = plain.coefficients.defined() ? plain.coefficients
                                                                : coefficients_for(task, readings),
                   .estimate = request.directions->layout().join(plain.gradients)});
    estimate = finish();
  });
  return estimate;
}

/// Returns E^T rule(d), which `weighed` holds, and that less E^T rule(E m).
PlainAndResidual dense_with_guess(const Task& task, const Request& request, const Weighed& weighed,
                                  const at::Tensor& guess) {
  const Layout& layout = request.directions->layout();
  const Weighed guessed = apply_rule(
      task, request, predicted_slopes(request, guess, failures_of(weighed.measured.slopes)));
  const auto plain = layout.join(weighed.gradients);
  return {.plain = plain, .residual = plain - layout.join(guessed.gradients)};
}

}  // namespace

Estimate estimate_gradient(const Task& task, Variables& variables) {
  if (task.options.backend == Backend::kSimulated) {
    return simulated_estimate(task, variables);
  }
  const Layout& layout = variables.layout();

  // m is predicted before the draw, so that it cannot depend on E.
  std::optional<GuessInUse> guess;
  if (task.options.guess && !guess.emplace(task, variables).needs_population()) {
    return guess->finish();
  }

  // E, and then E^T rule(d).
  const Request request = task.request(task.draw(layout));
  const Weighed plain = apply_rule(task, request, variables.measurer(request));
  if (!guess) {
    return teach_noise_then(task, request, plain, [&] {
      return conclude(task, variables, plain.gradients, plain.measured);
    });
  }

  // m + E^T rule(d) - E^T rule(E m).
  const auto both = plain.measured.reduction
                        ? reduced_with_guess(task, request, plain, guess->value())
                        : dense_with_guess(task, request, plain, guess->value());
  const auto corrected = guess->value() + both.residual;
  guess->observe(plain.measured, both.plain, both.residual);
  return teach_noise_then(task, request, plain, [&] { return guess->finish(corrected); });
}

Estimate estimate_gradient(const Task& task) {
  return with_variables(task,
                        [&](Variables& variables) { return estimate_gradient(task, variables); });
}

}  // namespace fwdgrad::detail
