#include "fwdgrad/estimator/guess_in_use.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/where.h>

#include "fwdgrad/noise/held.h"
#include "fwdgrad/runtime/rounding.h"

namespace fwdgrad::detail {
namespace {

/// Scales the guess to the length of a random direction, sqrt(D), so that sigma keeps its meaning.
at::Tensor direction_of(const at::Tensor& guess) {
  // Dividing by the largest value first keeps the squares from underflowing or overflowing.
  const auto largest = guess.abs().amax(-1, /*keepdim=*/true);
  const auto scaled = guess / largest;
  return (scaled * scaled.square().mean(-1, /*keepdim=*/true).rsqrt())
      .masked_fill_(largest.eq(0), 0);
}

}  // namespace

GuessInUse::GuessInUse(const Task& task, Variables& variables)
    : task_(task), variables_(variables), context_(variables.context()) {
  const auto x = feedback_.position = context_.position;
  feedback_.population = task.options.population;
  context_.loss_at = [loss_at = context_.loss_at, shape = x.sizes().vec()](const at::Tensor& y) {
    TORCH_CHECK_VALUE(y.sizes() == shape,
                      "fwdgrad::GuessContext::loss_at: expected a position of shape ",
                      at::IntArrayRef(shape), ", but got ", y.sizes(), ".");
    return loss_at(y);
  };
  const auto m = task.options.guess->predict(context_);
  TORCH_CHECK_VALUE(m.defined() && m.sizes() == x.sizes(),
                    "fwdgrad::Guess::predict must return a tensor of shape ", x.sizes(),
                    ", but returned ", m.defined() ? c10::str(m.sizes()) : "none", ".");
  feedback_.guess = m.detach().to(x);
}

bool GuessInUse::needs_population() const {
  return std::holds_alternative<ControlVariate>(task_.options.guess_use) ||
         task_.options.guess->learns_from_slopes();
}

void GuessInUse::observe(const WeightedSum& sum, at::Tensor plain, at::Tensor residual) {
  measured_ = sum.measured;
  feedback_.plain = std::move(plain);
  feedback_.residual = std::move(residual);
  feedback_.failed = count_usable(measured_.slopes).eq(0).unsqueeze(-1);
}

Estimate GuessInUse::finish() {
  const auto gradient = std::holds_alternative<ControlVariate>(task_.options.guess_use)
                            ? value() + feedback_.residual
                            : follow();
  if (!measured_.slopes.defined()) {
    // The ranks have exchanged no slopes, so they have not been compared yet.
    task_.ranks.agree();
    measured_.slopes = measured_.loss.unsqueeze(0).slice(0, 0, 0);
    feedback_.failed = measured_.loss.isfinite().logical_not_().unsqueeze(-1);
  }
  known_.guess = value().clone();
  const auto parts = variables_.layout().split(gradient.masked_fill(feedback_.failed, 0));
  Estimate result = conclude(task_, variables_,
                             {.measured = measured_, .gradients = LazyTensor::of(parts)}, known_);
  if (!task_.rehearsal) {
    task_.options.guess->update(feedback_);
  }
  return result;
}

at::Tensor GuessInUse::follow() {
  const GuessUse& use = task_.options.guess_use;
  if (std::holds_alternative<GuessAlone>(use)) {
    if (!measured_.loss.defined()) {
      measured_.loss = context_.loss_at(feedback_.position);
    }
    return value();
  }

  const auto direction = direction_of(value());
  const auto along = measure_along(direction, stencil_of(task_.options.probe));
  measured_.loss = along.loss;
  known_.guess_slope = along.slopes[0];
  const auto slope = usable(known_.guess_slope).to(direction.dtype());
  if (std::holds_alternative<AlongGuess>(use)) {
    return direction * (slope / direction.size(-1)).unsqueeze(-1);
  }

  const double sigma = std::get<BestStepAlongGuess>(use).sigma;
  const auto three =
      measure_along(direction, {.steps = {sigma, -sigma}, .centred = true, .span = 2 * sigma});
  const auto bend = (three.losses.select(1, 0).to(direction.dtype()) - three.loss).sum(0);
  const auto rounding = 8 * epsilon_of(three.loss.scalar_type()) * three.loss.abs();
  const auto second_derivative = bend.masked_fill(bend.abs() <= rounding, 0) / (sigma * sigma);
  known_.curvature = second_derivative / direction.size(-1);
  return direction * at::where(known_.curvature.gt(0), slope / second_derivative, 0).unsqueeze(-1);
}

Measurement GuessInUse::measure_along(const at::Tensor& direction, Stencil stencil) {
  const Layout& layout = variables_.layout();
  Request request =
      task_.request(std::make_shared<HeldDirections>(layout, layout.split(direction.unsqueeze(0))));
  request.stencil = std::move(stencil);
  Measurement result = variables_.measurer(request)->measure({}, /*with_sums=*/false);
  if (!result.loop_reason.empty()) {
    measured_.loop_reason = result.loop_reason;
  }
  return result;
}

}  // namespace fwdgrad::detail
