// Activation perturbation on the torch backend. The variables are offsets, all zero, that are added
// to the outputs of the linear layers, convolutions and embeddings that the closure runs.
#include <ATen/TensorOperators.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <exception>
#include <functional>
#include <iterator>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "fwdgrad/core/readout.h"
#include "fwdgrad/estimator/layer_gradients.h"
#include "fwdgrad/estimator/sigma.h"
#include "fwdgrad/estimator/variables.h"
#include "fwdgrad/noise/standard.h"
#include "fwdgrad/run/closure_measurer.h"
#include "fwdgrad/trace/layer_visitor.h"

namespace fwdgrad::detail {
namespace {

class LayerVariables final : public Variables {
 public:
  LayerVariables(const Task& task, LossRunner& runner);

  [[nodiscard]] const Layout& layout() const override { return plan_.layout(); }
  [[nodiscard]] double size() override;
  GuessContext context() override;
  std::unique_ptr<Measurer> measurer(Request request) override;
  std::optional<WeightedSum> known_gradient() override;
  void finish(const WeightedSum& sum, GradientWriter& writer, Estimate& estimate) override;
  [[nodiscard]] PaddingRows padding() const override { return runner_.padding(); }

 private:
  /// Joins what `part` returns for each use into `[problems, D]`. Undefined stands for zeros.
  [[nodiscard]] at::Tensor joined(const std::function<at::Tensor(const LayerUse&)>& part) const;

  [[nodiscard]] std::vector<at::Tensor> parameters_in(const std::vector<size_t>& places) const;
  [[nodiscard]] std::shared_ptr<const Directions> weight_noise(at::TensorList parameters) const {
    return draw_standard({.layout = Layout::of(parameters),
                          .population = task_.options.population,
                          .key = task_.key.fold(Purpose::kResidual).value});
  }
  /// Estimates the gradients in some `parameters` from passes of their own.
  WeightedSum measure_apart(at::TensorList parameters);
  /// Ends the runner's step, and gives `layers` the inputs that the trace kept, or else those of
  /// one more plain run. Returns what that run threw, if it had to be repeated.
  std::exception_ptr commit_and_revisit(const at::Tensor& slopes, LayerGradients& layers);

  const Task& task_;
  LossRunner& runner_;
  LayerPlan plan_;
  /// The offsets, and then the riders.
  std::vector<at::Tensor> perturbed_;
  ExtraNoise riders_;
  LayerVisitor adder_;
  /// The credited losses as a function of `perturbed_`.
  PerturbedLoss loss_;
};

LayerVariables::LayerVariables(const Task& task, LossRunner& runner)
    : task_(task),
      runner_(runner),
      plan_(task, runner),
      adder_(
          plan_.trace(),
          [this](size_t i, const Call& call) {
            add_to_output(call, call.interposer.resolve(perturbed_[i]));
          },
          // A rank must not take passes that the other ranks know nothing of.
          task.ranks.communicator != nullptr ? std::function<void(size_t)>()
                                             : [this](size_t i) { plan_.give_up(i); }),
      loss_{.runner = runner,
            .closure = [this] { return plan_.credit().credited(plan_.losses()); },
            .shape = plan_.credit().problems(),
            .tap = &adder_} {
  for (const auto& entry : layout().entries) {
    // The zeros take no memory. They must not be a view, whose tangent would have its layout too.
    const auto zero = at::zeros({}, at::dtype(entry.dtype).device(layout().device));
    perturbed_.push_back(zero.expand(entry.shape).variable_data());
  }
  if (const auto riders = parameters_in(plan_.riders()); !riders.empty()) {
    riders_ = {.directions = weight_noise(riders), .scales = plan_.rider_scales()};
    perturbed_.insert(perturbed_.end(), riders.begin(), riders.end());
  }
  loss_.tensors = perturbed_;
  loss_.centre = plan_.credit().credited(plan_.clean());
}

double LayerVariables::size() {
  std::vector<at::Tensor> sizes;
  LayerVisitor visitor(plan_.trace(), [&](size_t /*i*/, const Call& call) {
    sizes.push_back(call.results[0].toTensor().to(at::kFloat).square().nanmean().sqrt());
  });
  runner_.run([this] { return plan_.losses(); },
              [&](Interposer& interposer) { interposer.taps = {&visitor}; });
  return typical_size(sizes.empty() ? task_.parameters : sizes);
}

GuessContext LayerVariables::context() {
  const auto outputs = joined(&LayerUse::output);
  const auto loss_at = [this, outputs](const at::Tensor& position) {
    return loss_(layout().cast(layout().split(position - outputs)));
  };
  const auto gate = [](const LayerUse& use) {
    if (!use.output.defined()) {
      return at::Tensor();
    }
    return use.rectified ? use.output.relu().sign() : at::ones_like(use.output);
  };
  GuessContext context{.position = outputs.clone(), .loss_at = loss_at, .gate = joined(gate)};
  const at::Tensor& shown = plan_.outputs();
  if (shown.defined() && (plan_.clean().dim() == 1 || shown.size(0) == plan_.credit().count())) {
    context.targets = task_.readout->wanted(shown).to(outputs);
    context.output_error = task_.readout->error(shown).to(outputs);
  }
  if (task_.parts.head != HeadUse::kNone) {
    context.stream_gradient =
        joined([&](const LayerUse& use) { return plan_.stream_gradient(use); });
  }
  return context;
}

std::unique_ptr<Measurer> LayerVariables::measurer(Request request) {
  const auto& steps = request.stencil.steps;
  for (const auto& use : plan_.uses()) {
    TORCH_CHECK_VALUE(!request.lean || steps.empty() || task_.chooses_sigma ||
                          steps.front() >= epsilon_of(use.result.dtype) / 2,
                      "fwdgrad::optim::LeanES: activations of dtype ", use.result.dtype,
                      " would round away a perturbation of size ", steps.front(),
                      ". Use the probe fwdgrad::Dual, whose slopes are exact.");
  }
  return std::make_unique<ClosureMeasurer>(std::move(request), loss_, task_.options.batched,
                                           riders_);
}

std::optional<WeightedSum> LayerVariables::known_gradient() {
  if (task_.parts.head != HeadUse::kSource) {
    return std::nullopt;
  }
  task_.ranks.agree();
  WeightedSum sum{.measured = {.loss = loss_.centre, .slopes = loss_.centre.new_empty({0})}};
  for (const auto& use : plan_.uses()) {
    sum.gradients.push_back({.shape = c10::DimVector(use.result.shape), .add_rows = [&](auto&&...) {
                               return usable(
                                          plan_.stream_gradient(use).to(layout().working_dtype()))
                                   .mul_(loss_.centre.isfinite());
                             }});
  }
  return sum;
}

void LayerVariables::finish(const WeightedSum& sum, GradientWriter& writer, Estimate& estimate) {
  const at::Tensor& slopes = sum.measured.slopes;
  const auto& riders = plan_.riders();
  estimate.with_weight_noise = plan_.with_weight_noise();
  std::vector<size_t> apart;
  std::ranges::set_difference(estimate.with_weight_noise, riders, std::back_inserter(apart));
  WeightedSum apart_sum;
  if (!apart.empty()) {
    apart_sum = measure_apart(parameters_in(apart));
    estimate.loop_reason =
        estimate.looped() ? estimate.loop_reason : apart_sum.measured.loop_reason;
  }

  LayerGradients layers(task_, plan_, sum.gradients, estimate.with_weight_noise, writer);
  const auto interruption = commit_and_revisit(slopes, layers);
  layers.finish();
  for (size_t i = 0; i < apart.size(); ++i) {
    writer.write(apart[i], apart_sum.gradients[i]);
  }
  if (!riders.empty()) {
    const auto coefficients = plan_.credit().mean_of(usable(slopes).div(divisor_of(slopes)));
    const Chunk noise = riders_.directions->chunk({.count = slopes.size(0)}, /*lazily=*/true);
    for (size_t i = 0; i < riders.size(); ++i) {
      writer.write(riders[i], noise.parts[i]->sum(coefficients / riders_.scales[i]));
    }
  }

  if (interruption) {
    std::rethrow_exception(interruption);
  }
  estimate.loss = plan_.credit().mean_of(sum.measured.loss);
  estimate.per_example = plan_.credit().unit() != LossCredit::Unit::kBatch;
  estimate.shared_slope_reason = plan_.shared_slope_reason();
}

at::Tensor LayerVariables::joined(const std::function<at::Tensor(const LayerUse&)>& part) const {
  std::vector<at::Tensor> parts;
  for (size_t i = 0; i < layout().entries.size(); ++i) {
    const auto values = i < plan_.uses().size() ? part(plan_.uses()[i]) : at::Tensor();
    parts.push_back(values.defined() ? values.reshape_as(perturbed_[i]) : perturbed_[i]);
  }
  return layout().join(parts);
}

std::vector<at::Tensor> LayerVariables::parameters_in(const std::vector<size_t>& places) const {
  std::vector<at::Tensor> parameters(places.size());
  std::ranges::transform(places, parameters.begin(),
                         [&](size_t place) { return task_.parameters[place]; });
  return parameters;
}

WeightedSum LayerVariables::measure_apart(at::TensorList parameters) {
  Task averaged = task_;
  averaged.options.rule = MeanOfSlopes{};
  const Request request = averaged.request(weight_noise(parameters));
  // An example that fails must not take the others with it.
  const auto sound = loss_.shape.empty() ? at::Tensor() : plan_.clean().isfinite();
  const auto mean_loss = [&] {
    return (sound.defined() ? plan_.losses().where(sound, 0) : plan_.losses()).mean();
  };
  const PerturbedLoss loss{.runner = runner_, .closure = mean_loss, .tensors = parameters};
  return apply_rule(averaged, request,
                    std::make_unique<ClosureMeasurer>(request, loss, task_.options.batched));
}

std::exception_ptr LayerVariables::commit_and_revisit(const at::Tensor& slopes,
                                                      LayerGradients& layers) {
  const auto& uses = plan_.uses();
  if (plan_.trace().kept_inputs()) {
    runner_.commit(slopes, task_.span());
    for (size_t i = 0; i < uses.size(); ++i) {
      layers.take(i, uses[i].input, uses[i].rectified ? uses[i].inactive : at::Tensor());
    }
    return nullptr;
  }
  bool has_begun = false;
  LayerVisitor visitor(plan_.trace(), [&](size_t i, const Call& call) {
    has_begun = true;
    const LayerUse& use = uses[i];
    auto output = call.results[0].toTensor();
    output = use.rectified && use.has_late_bias ? output.add(task_.parameters[use.bias.value_or(0)])
                                                : output;
    // The input is copied, since a tied weight has to wait for its later uses.
    layers.take(i, call.arguments[use.input_argument].toTensor().detach().clone(),
                use.rectified ? output.le(0) : at::Tensor());
  });
  const auto revisit = [&] {
    runner_.commit(slopes, task_.span(),
                   [&](Interposer& interposer) { interposer.taps = {&visitor}; });
  };
  try {
    revisit();
    return nullptr;
  } catch (const std::exception&) {
    if (!has_begun) {
      throw;
    }
    // Weights have moved, and cannot be put back. So after Ctrl-C, another run moves the rest.
    revisit();
    return std::current_exception();
  }
}

}  // namespace

std::unique_ptr<Variables> layer_variables(const Task& task, LossRunner& runner) {
  return std::make_unique<LayerVariables>(task, runner);
}

}  // namespace fwdgrad::detail
