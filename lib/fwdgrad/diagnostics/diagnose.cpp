#include "fwdgrad/diagnostics/diagnose.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/stack.h>

#include <iomanip>
#include <sstream>

#include "fwdgrad/diagnostics/predicted_variance.h"
#include "fwdgrad/estimator/step.h"
#include "fwdgrad/guesses/backprop.h"
#include "fwdgrad/runtime/generator_states.h"
#include "fwdgrad/runtime/own_arithmetic.h"

namespace fwdgrad {
namespace {

constexpr const char* kDiagnose = "fwdgrad::diagnose";
constexpr int64_t kJackknifeGroups = 10;

/// Sums over estimates h of a unit vector: of h itself, and of 1, |h|^2 and the cosine.
struct Totals {
  at::Tensor vector;
  at::Tensor scalars;

  /// The gain, the squared bias, the variance and the cosine.
  [[nodiscard]] at::Tensor statistics(const at::Tensor& unit) const {
    const auto count = scalars[0];
    const auto mean = vector / count;
    const auto variance =
        ((scalars[1] / count) - mean.dot(mean)).clamp_min(0) * count / (count - 1);
    return at::stack({mean.dot(unit), (mean - unit).square().sum() - (variance / count), variance,
                      scalars[2] / count});
  }
};

at::Tensor gradient_in_weights(detail::Task task) {
  // With activations perturbed, the closure may return a loss for each example.
  const detail::Closure mean = [loss = task.loss] { return (*loss)().mean(); };
  if (task.options.perturb != Perturb::kWeights) {
    task.loss = &mean;
  }
  return task.with_runner([&](detail::LossRunner& runner) {
    return detail::backpropagate(detail::weight_variables(task, runner, /*fused=*/false)->context(),
                                 kDiagnose)
        .gradient;
  });
}

std::optional<double> predict(const detail::Task& task, const at::Tensor& g,
                              const at::Tensor& guess) {
  if (task.options.perturb != Perturb::kWeights && task.perceptron == nullptr) {
    return std::nullopt;  // There is no theory for the activations of a closure.
  }
  return task.with_runner([&](detail::LossRunner& runner) {
    const auto variables = detail::variables_for(task, runner);
    const auto own = task.options.perturb == Perturb::kWeights
                         ? g
                         : detail::backpropagate(variables->context(), kDiagnose).gradient;
    return detail::predicted_variance(task, *variables, guess.defined() ? own - guess : own);
  });
}

/// Gives the parameters their values from `start`, `[D]`. Perturbing them in place and back again
/// may have rounded them. A step would have moved them further, and then this throws.
void restore(const detail::Task& task, const at::Tensor& start) {
  const auto& parameters = task.parameters;
  const auto moved = (task.weights.join(parameters).detach() - start).norm();
  const auto values = task.weights.split(start);
  bool in_16_bits = false;
  for (size_t i = 0; i < parameters.size(); ++i) {
    parameters[i].detach().copy_(values[i]);
    in_16_bits |= parameters[i].element_size() < 4;
  }
  const double rounding = in_16_bits ? 2e-2 : 1e-5;
  TORCH_CHECK_VALUE(!moved.gt((start.norm() + 1) * rounding).item<bool>(), kDiagnose,
                    ": the function moved the parameters, but must only return an estimate.");
}

/// Compares `sample(i)`, for each i below the number of samples, with the gradient `g`.
Diagnosis compare(const std::function<at::Tensor(int64_t)>& sample, const at::Tensor& g,
                  const DiagnoseOptions& options) {
  TORCH_CHECK_VALUE(options.samples >= kJackknifeGroups, kDiagnose, ": samples must be at least ",
                    kJackknifeGroups, ", but is ", options.samples, ".");
  const auto length = g.to(at::kDouble).norm().item<double>();
  TORCH_CHECK_VALUE(std::isfinite(length) && length > 0, kDiagnose, ": the gradient's length is ",
                    length, ", so there is nothing to compare with.");
  const auto unit = g.flatten().to(at::kDouble) / length;

  const Totals groups{.vector = unit.new_zeros({kJackknifeGroups, unit.numel()}),
                      .scalars = unit.new_zeros({kJackknifeGroups, 3})};
  for (int64_t i = 0; i < options.samples; ++i) {
    const auto h = sample(i).flatten().to(unit) / length;
    const auto square = h.dot(h);
    groups.vector[i % kJackknifeGroups].add_(h);
    groups.scalars[i % kJackknifeGroups].add_(at::stack(
        {h.new_ones({}), square, (h.dot(unit) / square.sqrt()).masked_fill(square == 0, 0)}));
  }

  const Totals all{.vector = groups.vector.sum(0), .scalars = groups.scalars.sum(0)};
  std::vector<at::Tensor> left_out(kJackknifeGroups);
  for (int64_t i = 0; i < kJackknifeGroups; ++i) {
    left_out[i] =
        Totals{.vector = all.vector - groups.vector[i], .scalars = all.scalars - groups.scalars[i]}
            .statistics(unit);
  }
  const auto measured = [values = all.statistics(unit), rest = at::stack(left_out, 1)](int64_t i) {
    return detail::jackknife(values[i], rest[i]);
  };
  return {.gradient_norm = length,
          .gain = measured(0),
          .squared_bias = measured(1),
          .variance = measured(2),
          .cosine = measured(3),
          .predicted_variance = {}};
}

}  // namespace

Diagnosis diagnose(const Estimator& estimator, const Objective& objective,
                   const DiagnoseOptions& options) {
  const detail::OwnArithmetic own_arithmetic;
  Diagnosis result;
  detail::on_all_ranks(estimator.options().sharding, [&] {
    auto task = detail::Task::of(estimator, objective);
    task.rehearsal = true;
    const auto key = task.key.fold(detail::Purpose::kDirections);
    at::Tensor guess;
    const auto sample = [&](int64_t i) {
      task.key = key.fold(i);
      const Estimate estimate = detail::take_step(task);
      task.chosen_sigma.is_settled = true;
      guess = estimate.guess;
      return estimate.dense();
    };
    const auto g = gradient_in_weights(task);
    result = compare(sample, g, options);
    if (const auto variance = predict(task, g, guess)) {
      result.predicted_variance = *variance / (result.gradient_norm * result.gradient_norm);
    }
  });
  return result;
}

Diagnosis diagnose(const std::function<EstimatedGradient()>& estimate,
                   const std::vector<at::Tensor>& parameters, const Objective& objective,
                   const DiagnoseOptions& options) {
  const Objective scalar = [&] {
    auto loss = objective();
    TORCH_CHECK_VALUE(loss.numel() == 1, kDiagnose,
                      ": to diagnose a function, the objective must be a scalar, but has shape ",
                      loss.sizes(), ". Take the mean over examples, or the sum over problems.");
    return loss;
  };
  // This task is no rehearsal, so that the global generators show whether the loss drew from them.
  const auto task = detail::Task::of(Estimator(parameters), scalar);
  const detail::GeneratorStates before({task.weights.device});
  const auto g = gradient_in_weights(task);
  const bool drew = detail::GeneratorStates({task.weights.device}).hash() != before.hash();
  before.restore();
  TORCH_CHECK_VALUE(
      !drew, kDiagnose,
      ": the loss draws random numbers, so each estimate would be of another gradient. "
      "Turn dropout off with eval(), and draw the batch outside the closure.");

  const auto start = task.weights.join(task.parameters).detach();
  const auto sample = [&](int64_t /*i*/) {
    auto tensors = estimate().tensors;
    restore(task, start);
    if (tensors.size() == 1 && tensors.front().defined() && tensors.front().sizes() == g.sizes()) {
      return tensors.front().detach();
    }
    detail::check_fit("fwdgrad::diagnose: unless it returns all values as one vector, the function",
                      tensors, task.weights);
    return task.weights.join(tensors).detach();
  };
  return compare(sample, g, options);
}

std::ostream& operator<<(std::ostream& stream, const Diagnosis& diagnosis) {
  std::ostringstream text;
  const auto row = [&](const char* name, double value) -> std::ostream& {
    return text << std::left << std::setw(20) << name << std::setprecision(4) << value;
  };
  const auto measured = [&](const char* name, Measured figure) {
    row(name, figure.value) << " +- " << std::setprecision(2) << figure.standard_error << '\n';
  };
  row("gradient norm", diagnosis.gradient_norm) << '\n';
  measured("gain", diagnosis.gain);
  measured("squared bias", diagnosis.squared_bias);
  measured("cosine", diagnosis.cosine);
  measured("variance", diagnosis.variance);
  if (diagnosis.predicted_variance) {
    row("predicted variance", *diagnosis.predicted_variance) << '\n';
  }
  return stream << text.str();
}

}  // namespace fwdgrad
