#include "fwdgrad/diagnostics/check.h"

#include <ATen/TensorOperators.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <ostream>

#include "fwdgrad/estimator/sigma.h"
#include "fwdgrad/estimator/step.h"
#include "fwdgrad/estimator/task.h"
#include "fwdgrad/guesses/backprop.h"
#include "fwdgrad/noise/standard.h"
#include "fwdgrad/run/closure_measurer.h"
#include "fwdgrad/runtime/own_arithmetic.h"
#include "fwdgrad/runtime/rounding.h"

namespace fwdgrad {
namespace {

/// A parameter with less than this share of the gradient's length is judged against that share, so
/// that rounding does not count against a gradient that is nearly zero.
constexpr double kLeastShare = 0.01;

double tolerance_for(const detail::Task& task) {
  double epsilon = 0;
  for (const auto& entry : task.weights.entries) {
    epsilon = std::max(epsilon, detail::epsilon_of(entry.dtype));
  }
  if (!std::holds_alternative<Dual>(task.options.probe) ||
      epsilon > detail::epsilon_of(at::kFloat) ||
      detail::OwnArithmetic::callers_autocast(task.weights.device)) {
    return 0.25;  // ES steps over the kinks of ReLU and pooling, which can cost a tenth or more.
  }
  // FG may use TF32, whose products are right to about 1e-3.
  return epsilon > detail::epsilon_of(at::kDouble) ? 0.01 : 1e-7;
}

/// The graph leads to the parameters themselves, so that custom functions count. A parameter's own
/// hooks do not, since an estimate passes through them only after its slopes have been measured.
std::vector<at::Tensor> gradients_by_backprop(const detail::Task& task,
                                              detail::LossRunner& runner) {
  const bool plain_tensors = !task.parameters.front().requires_grad();
  const auto mark = [&](bool required) {
    for (size_t i = 0; plain_tensors && i < task.parameters.size(); ++i) {
      task.parameters[i].set_requires_grad(required);
    }
  };
  std::vector<std::vector<std::unique_ptr<torch::autograd::FunctionPreHook>>> hooks(
      task.parameters.size());
  const auto swap_hooks = [&] {
    for (size_t i = 0; i < hooks.size(); ++i) {
      hooks[i].swap(torch::autograd::impl::hooks(task.parameters[i]));
    }
  };
  const auto put_back = c10::make_scope_exit([&] {
    swap_hooks();
    mark(false);
  });
  mark(true);
  swap_hooks();
  const at::AutoGradMode with_graph(true);
  return detail::backpropagate(runner.run(*task.loss).sum(), task.parameters);
}

struct Slopes {
  at::Tensor measured;
  at::Tensor loss;
  std::shared_ptr<const Directions> directions;
};

/// Perturbs only the parameter in `place`.
Slopes slopes_in(const detail::Task& task, detail::LossRunner& runner, size_t place,
                 const Probe& probe) {
  const at::Tensor& parameter = task.parameters[place];
  auto request = task.request(draw_standard({.layout = Layout::of(parameter),
                                             .population = task.options.population,
                                             .key = task.key.fold(place).value}));
  request.outputs = false;
  request.stencil = detail::stencil_of(probe);
  // The second term gives a slope of zero, in place of an error, if the loss ignores the parameter.
  const detail::PerturbedLoss loss{
      .runner = runner,
      .closure = [&] { return (*task.loss)().sum() + (parameter.flatten()[0] * 0); },
      .tensors = parameter};
  const auto measured = detail::ClosureMeasurer(request, loss, task.options.batched)
                            .measure(request.everyone(), /*with_sums=*/false);
  return {.measured = measured.slopes.to(at::kDouble),
          .loss = measured.loss,
          .directions = request.directions};
}

CheckedParameter check_parameter(const detail::Task& task, detail::LossRunner& runner, size_t place,
                                 const at::Tensor& gradient, double least_norm) {
  const auto [slopes, loss, directions] = slopes_in(task, runner, place, task.options.probe);
  const auto expected = directions->project(directions->layout().join(gradient));
  const auto norm = gradient.to(at::kDouble).norm().item<double>();
  const auto moves_loss = [&] {
    const double span = detail::typical_size(task.parameters[place]);
    const Slopes wide = slopes_in(task, runner, place, Antithetic{.sigma = span / 2});
    // A bias before a normalisation changes the loss by rounding alone.
    const auto rounding =
        wide.loss.abs().mul(std::sqrt(detail::epsilon_of(task.parameters[place].scalar_type())));
    return wide.measured.abs().mul(span).gt(rounding).any().item<bool>();
  };
  return {.name = task.model->name_of(task.parameters[place]),
          .gradient_norm = norm,
          .error = std::sqrt((slopes - expected).square().mean().item<double>()) /
                   std::max(norm, least_norm),
          .is_flat = !slopes.any().item<bool>() && moves_loss()};
}

CheckReport compare_slopes(const detail::Task& task, detail::LossRunner& runner, double tolerance) {
  runner.start();
  const auto gradients = gradients_by_backprop(task, runner);
  runner.audit();
  const auto length = detail::flatten_and_join(gradients).to(at::kDouble).norm().item<double>();
  const double least = std::max(kLeastShare * length, std::numeric_limits<double>::min());
  CheckReport report;
  for (size_t place = 0; place < gradients.size(); ++place) {
    auto& checked = report.parameters.emplace_back(
        check_parameter(task, runner, place, gradients[place], least));
    checked.agrees = checked.error <= tolerance && !checked.is_flat;
  }
  return report;
}

}  // namespace

std::vector<std::string> CheckReport::disagreeing() const {
  std::vector<std::string> names;
  for (const auto& parameter : parameters) {
    if (!parameter.agrees) {
      names.push_back(parameter.name);
    }
  }
  return names;
}

CheckReport check(const Estimator& estimator, const Objective& objective,
                  const CheckOptions& options) {
  TORCH_CHECK_VALUE(options.directions >= 1,
                    "fwdgrad::check: directions must be at least 1, but is ", options.directions,
                    ".");
  TORCH_CHECK_VALUE(options.tolerance.value_or(0) >= 0,
                    "fwdgrad::check: the tolerance must not be negative, but is ",
                    options.tolerance.value_or(0), ".");
  const detail::OwnArithmetic own_arithmetic;
  auto task = detail::Task::of(estimator, objective);
  task.rehearsal = true;
  if (task.chooses_sigma) {
    task.with_runner([&](detail::LossRunner& runner) {
      detail::choose_sigma(task, *detail::variables_for(task, runner));
    });
  }
  task.options.population = options.directions;
  if (const auto steps = detail::stencil_of(task.options.probe).steps; !steps.empty()) {
    task.options.probe = Antithetic{.sigma = steps.front()};
  }
  const double tolerance = options.tolerance.value_or(tolerance_for(task));
  return task.with_runner(
      [&](detail::LossRunner& runner) { return compare_slopes(task, runner, tolerance); });
}

std::ostream& operator<<(std::ostream& stream, const CheckReport& report) {
  if (report.agrees()) {
    return stream << "The slopes agree with backprop's in every parameter.\n";
  }
  for (const auto& parameter : report.parameters) {
    if (parameter.is_flat) {
      stream
          << parameter.name
          << ": every slope is zero although the loss depends on it, so it cannot learn. "
             "Use ES with no sigma given, which measures a sigma that crosses the loss's steps.\n";
    } else if (!parameter.agrees) {
      stream << parameter.name << ": the slopes differ from backprop's, with a relative error of "
             << parameter.error << ". Its gradient has length " << parameter.gradient_norm << ".\n";
    }
  }
  return stream;
}

}  // namespace fwdgrad
