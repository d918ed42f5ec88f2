#include <algorithm>

#include "fwdgrad/core/readout.h"
#include "fwdgrad/estimator/agreement.h"
#include "fwdgrad/estimator/sigma.h"
#include "fwdgrad/estimator/variables.h"
#include "fwdgrad/fused/low_rank.h"
#include "fwdgrad/fused/perceptron_measurer.h"
#include "fwdgrad/fused/recogniser.h"
#include "fwdgrad/noise/reduced_draw.h"
#include "fwdgrad/noise/sampler.h"
#include "fwdgrad/run/closure_measurer.h"
#include "fwdgrad/runtime/process_switches.h"

namespace fwdgrad::detail {
namespace {

/// Whether any rank's program has asked for this step's directions. All must draw alike.
bool any_rank_asked_for_directions(const Task& task) {
  if (task.ranks.communicator == nullptr) {
    return task.directions_asked;
  }
  const auto answers = task.ranks.gather_agreeing(task.directions_asked ? "yes" : "");
  return !std::ranges::all_of(answers, &std::string::empty);
}

/// Returns why neither backend may take the reduced draw along `directions`, or nothing if it may.
const char* reason_to_draw_densely(const Task& task, const Directions& directions) {
  const Sampler* sampler = Sampler::of(directions);
  if (task.rates) {
    return "LeanES was given no `rank`";
  }
  if (!task.options.reduced_draw) {
    return "the option `reduced_draw` is off";
  }
  // These two look at the directions again, and so need the noise that the reduced draw leaves out.
  if (!task.options.rule->traits().averages) {
    return "the rule does not average the slopes";
  }
  if (task.parts.learner() != nullptr) {
    return "the noise learns from its directions";
  }
  // The direction along a guess has no sampler either.
  if (sampler == nullptr || !sampler->entrywise() ||
      sampler->distribution != Distribution::kGaussian) {
    return "the noise is not plain Gaussian";
  }
  if (task.options.problem_dims > 0) {
    return "there are independent problems";
  }
  return any_rank_asked_for_directions(task) ? "this step's directions were asked for" : "";
}

class WeightVariables final : public Variables {
 public:
  WeightVariables(const Task& task, LossRunner& runner, bool fused) : task_(task), runner_(runner) {
    if (fused && task.perceptron != nullptr) {
      batch_ = *task.perceptron;
      return;
    }
    runner_.start();
    if (fused) {
      recognise();
    }
  }

  [[nodiscard]] const Layout& layout() const override { return task_.weights; }

  [[nodiscard]] double size() override { return typical_size(task_.parameters); }

  GuessContext context() override {
    return {.position = layout().join(task_.parameters), .loss_at = [this](const at::Tensor& x) {
              return loss()(layout().cast(layout().split(x)));
            }};
  }

  std::unique_ptr<Measurer> measurer(Request request) override {
    request.dense_reason = reason_to_draw_densely(task_, *request.directions);
    if (batch_) {
      if (!request.stencil.steps.empty()) {
        full_precision_.emplace();
      }
      return fused_measurer(std::move(request), *batch_);
    }
    PerturbedLoss measured = loss();
    if (request.outputs) {
      TORCH_CHECK_VALUE(task_.readout != nullptr,
                        "fwdgrad::Estimator: ", task_.options.rule->name(),
                        " needs to see the network's outputs. Pass Objective::cross_entropy or "
                        "Objective::squared_error.");
      measured.closure = [this] { return task_.readout->run(); };
      measured.shape = runner_.run(measured.closure).sizes().vec();
    }
    return std::make_unique<ClosureMeasurer>(std::move(request), std::move(measured),
                                             task_.options.batched);
  }

  void finish(const WeightedSum& sum, GradientWriter& writer, Estimate& estimate) override {
    full_precision_.reset();
    runner_.commit(sum.measured.slopes, task_.span());
    // Under ES, the members of another rank may have taken another branch.
    const bool saw_all = task_.ranks.communicator == nullptr || estimate.sigma == 0;
    for (size_t place = 0; place < sum.gradients.size(); ++place) {
      if (!saw_all || !runner_.ignores(place)) {
        writer.write(place, sum.gradients[place]);
      }
    }
    estimate.backend = batch_ ? Backend::kFused : Backend::kTorch;
    estimate.reduced_draw = sum.measured.reduction != nullptr;
    estimate.dense_reasons = sum.measured.dense_reasons;
  }

  [[nodiscard]] PaddingRows padding() const override { return runner_.padding(); }

  [[nodiscard]] std::optional<double> variance(const at::Tensor& r, double u,
                                               double v) const override {
    return ((u * static_cast<double>(layout().dimension())) + v) * r.square().sum().item<double>();
  }

 private:
  PerturbedLoss loss() {
    return {.runner = runner_,
            .closure = std::cref(*task_.loss),
            .tensors = task_.parameters,
            .shape = layout().problems};
  }

  void recognise() {
    // A tap does not see the writes to weights that the runner leaves out.
    if (!task_.model->habits.writes_weights) {
      batch_ = recognise_perceptron(runner_, *task_.loss, task_.parameters);
    }
    // The curvature is found from outputs with a row for each of the objective's own examples.
    if (batch_ && task_.options.rule->traits().needs_curvature &&
        (task_.readout == nullptr || task_.readout->targets.size(0) != batch_->examples())) {
      batch_.reset();
    }
    agree_on_perceptron(task_, batch_ ? &*batch_ : nullptr);
    if (!batch_) {
      refuse_if_fused_is_needed(
          task_.options,
          "the closure is not exactly a perceptron with cross-entropy or squared error");
    }
  }

  std::unique_ptr<Measurer> fused_measurer(Request request, const PerceptronBatch& batch) {
    const Sampler* sampler = Sampler::of(*request.directions);
    if (sampler != nullptr && sampler->factors > 0 && !request.outputs) {
      return low_rank_measurer(std::move(request), batch, task_.options.split_batch);
    }
    // An Mlp's own kernels gain from the reduced draw at any size.
    const bool is_plain_mlp = task_.perceptron != nullptr && task_.options.guess == nullptr;
    return std::make_unique<PerceptronMeasurer>(std::move(request), batch, task_.ranks,
                                                is_plain_mlp ? 0 : kLeastNormalsSpared);
  }

  const Task& task_;
  LossRunner& runner_;
  /// Set if the fused backend answers.
  std::optional<PerceptronBatch> batch_;
  std::optional<FullPrecisionKernels> full_precision_;
};

}  // namespace

std::unique_ptr<Variables> weight_variables(const Task& task, LossRunner& runner, bool fused) {
  return std::make_unique<WeightVariables>(task, runner, fused);
}

}  // namespace fwdgrad::detail
