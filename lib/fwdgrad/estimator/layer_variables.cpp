// Activation perturbation on the torch backend. The variables are offsets, all zero, that are added
// to the outputs of the linear layers, convolutions and embeddings that the closure runs.
#include <ATen/TensorOperators.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include "fwdgrad/core/readout.h"
#include "fwdgrad/estimator/apply_rule.h"
#include "fwdgrad/estimator/layer_plan.h"
#include "fwdgrad/estimator/variables.h"
#include "fwdgrad/noise/standard.h"
#include "fwdgrad/rules/built_in.h"
#include "fwdgrad/run/closure_measurer.h"

namespace fwdgrad::detail {
namespace {

/// Multiplies each of `tensors` by its scale to the power of `exponent`, in place.
std::vector<at::Tensor> scaled_by(std::vector<at::Tensor> tensors,
                                  const std::vector<double>& scales, double exponent) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (scales[i] != 1) {
      tensors[i].mul_(std::pow(scales[i], exponent));
    }
  }
  return tensors;
}

class LayerVariables final : public Variables {
 public:
  explicit LayerVariables(const Task& task);

  [[nodiscard]] const Layout& layout() const override { return plan_.layout(); }
  GuessContext context() override;
  std::unique_ptr<Measurer> measurer(Request request) override {
    return std::make_unique<ClosureMeasurer>(std::move(request), loss_, task_.options.batched,
                                             riders_);
  }
  Estimate finish(std::vector<at::Tensor> gradients, const Measurement& measured) override;

 private:
  /// Joins what `part` returns for each use into `[problems, D]`. Undefined stands for zeros.
  [[nodiscard]] at::Tensor joined(const std::function<at::Tensor(const LayerUse&)>& part) const;
  /// Estimates the gradients of the plan's others, from the `slopes` if they rode, and otherwise in
  /// passes of their own.
  std::vector<at::Tensor> estimate_others(const at::Tensor& slopes);

  const Task& task_;
  LossRunner runner_;
  LayerPlan plan_;
  Estimate estimate_;
  /// The noise on the others, if they ride.
  std::shared_ptr<const Directions> riders_;
  /// The offsets, and then the others if they ride.
  std::vector<at::Tensor> probed_;
  LayerVisitor adder_;
  /// The credited losses as a function of those.
  Probed loss_;
};

LayerVariables::LayerVariables(const Task& task)
    : task_(task),
      runner_(task.runner()),
      plan_(task, runner_),
      estimate_(plan_.outline()),
      adder_(plan_.visitor([this](size_t i, const Call& call) {
        add_to_output(call, call.interposer.resolve(probed_[i]));
      })),
      loss_{.runner = runner_,
            .closure = [this] { return plan_.credit().credited(plan_.losses()); },
            .shape = plan_.credit().problems(),
            .tap = &adder_} {
  for (const auto& entry : plan_.layout().entries) {
    probed_.push_back(at::zeros(entry.shape, at::dtype(entry.dtype).device(task.weights.device)));
  }
  if (!plan_.rider_scales().empty()) {
    riders_ = transformed(plan_.draw_for_others(), [this](std::vector<at::Tensor> members) {
      return scaled_by(std::move(members), plan_.rider_scales(), 1);
    });
    probed_.insert(probed_.end(), plan_.others().begin(), plan_.others().end());
  }
  loss_.tensors = probed_;
}

GuessContext LayerVariables::context() {
  const auto outputs = joined(&LayerUse::output);
  const auto loss_at = [this, outputs](const at::Tensor& position) {
    return loss_(layout().cast(layout().split(position - outputs)));
  };
  GuessContext context{
      .position = outputs.clone(), .loss_at = loss_at, .gate = joined([](const LayerUse& use) {
                                                         return use.rectified
                                                                    ? use.output.relu().sign()
                                                                    : at::ones_like(use.output);
                                                       })};
  const at::Tensor& shown = plan_.outputs();
  if (shown.defined() && (plan_.clean().dim() == 1 || shown.size(0) == plan_.credit().count())) {
    context.targets = task_.readout->wanted(shown).to(outputs);
    context.output_error = task_.readout->error(shown).to(outputs);
  }
  if (backpropagates_head(task_.options)) {
    context.stream_gradient =
        joined([&](const LayerUse& use) { return plan_.stream_gradient(use); });
  }
  return context;
}

at::Tensor LayerVariables::joined(const std::function<at::Tensor(const LayerUse&)>& part) const {
  std::vector<at::Tensor> parts;
  for (size_t i = 0; i < layout().entries.size(); ++i) {
    const auto values = i < plan_.uses().size() ? part(plan_.uses()[i]) : at::Tensor();
    parts.push_back(values.defined() ? values.reshape_as(probed_[i]) : probed_[i]);
  }
  return layout().join(parts);
}

Estimate LayerVariables::finish(std::vector<at::Tensor> gradients, const Measurement& measured) {
  auto& sums = estimate_.gradients;
  for (const auto& parameter : task_.parameters) {
    sums.push_back(parameter.new_zeros(parameter.sizes(), layout().working_dtype()));
  }
  for (size_t i = 0; i < plan_.uses().size(); ++i) {
    const LayerUse& use = plan_.uses()[i];
    const auto delta = gradients[i].reshape(use.result.shape) / plan_.credit().count();
    if (use.rectified) {
      delta.masked_fill_(use.output <= 0, 0);
    }
    use.add_weight_gradient(sums[use.weight.place], /*first_row=*/0,
                            use.whitened(use.input, task_.options.whitening), delta);
    if (use.bias) {
      sums[*use.bias].add_(use.bias_gradient(delta));
    }
  }
  if (!plan_.others().empty()) {
    const auto others = estimate_others(measured.slopes);
    for (size_t i = 0; i < others.size(); ++i) {
      sums[estimate_.with_weight_noise[i]] = others[i];
    }
  }
  runner_.clear_padding_rows(sums);
  runner_.commit(measured.slopes);
  estimate_.loss = plan_.credit().mean_of(measured.loss);
  return std::move(estimate_);
}

std::vector<at::Tensor> LayerVariables::estimate_others(const at::Tensor& slopes) {
  if (riders_) {
    const Layout& weights = riders_->layout();
    const auto coefficients = plan_.credit().mean_of(usable(slopes).div(divisor_of(slopes)));
    return scaled_by(weights.split(riders_->combine(coefficients.to(weights.working_dtype()))),
                     plan_.rider_scales(), -2);
  }
  Task averaged = task_;
  averaged.options.rule = MeanOfSlopes{};
  const Request request = averaged.request(plan_.draw_for_others());
  // An example that fails must not take the others with it.
  const auto sound = estimate_.per_example ? plan_.clean().isfinite() : at::Tensor();
  const auto mean_loss = [&] {
    return (sound.defined() ? plan_.losses().where(sound, 0) : plan_.losses()).mean();
  };
  const Probed loss{.runner = runner_, .closure = mean_loss, .tensors = plan_.others()};
  Weighed mean = apply_rule(
      averaged, request, std::make_unique<ClosureMeasurer>(request, loss, task_.options.batched));
  estimate_.loop_reason = mean.measured.loop_reason;
  return std::move(mean.gradients);
}

}  // namespace

std::unique_ptr<Variables> layer_variables(const Task& task) {
  return std::make_unique<LayerVariables>(task);
}

}  // namespace fwdgrad::detail
