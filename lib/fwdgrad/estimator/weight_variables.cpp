#include "fwdgrad/backends/perceptron/low_rank.h"
#include "fwdgrad/backends/perceptron/perceptron_measurer.h"
#include "fwdgrad/backends/torch/closure_measurer.h"
#include "fwdgrad/core/readout.h"
#include "fwdgrad/estimator/variables.h"
#include "fwdgrad/noise/sampler.h"

namespace fwdgrad::detail {
namespace {

class WeightVariables final : public Variables {
 public:
  WeightVariables(const Task& task, bool fused)
      : task_(task), fused_(fused), runner_(task.runner()) {
    if (!fused) {
      runner_.start();
    }
  }

  [[nodiscard]] const Layout& layout() const override { return task_.weights; }

  GuessContext context() override {
    return {.position = layout().join(task_.parameters), .loss_at = [this](const at::Tensor& x) {
              return loss()(layout().cast(layout().split(x)));
            }};
  }

  std::unique_ptr<Measurer> measurer(Request request) override {
    if (fused_) {
      return fused_measurer(std::move(request));
    }
    Probed measured = loss();
    if (request.outputs) {
      TORCH_CHECK_VALUE(task_.readout != nullptr, "fwdgrad::Estimator: ", task_.parts.rule->name(),
                        " needs to see the network's outputs. Pass Objective::cross_entropy or "
                        "Objective::squared_error.");
      measured.closure = [this] { return task_.readout->run(); };
      measured.shape = runner_.run(measured.closure).sizes().vec();
    }
    return std::make_unique<ClosureMeasurer>(std::move(request), std::move(measured),
                                             task_.options.batched);
  }

  Estimate finish(std::vector<at::Tensor> gradients, const Measurement& measured) override {
    runner_.clear_padding_rows(gradients);
    runner_.commit(measured.slopes);
    Estimate estimate;
    estimate.gradients = std::move(gradients);
    estimate.backend = fused_ ? Backend::kFused : Backend::kTorch;
    estimate.reduced_draw = reduced_;
    return estimate;
  }

  [[nodiscard]] std::optional<double> variance(const at::Tensor& r, double u,
                                               double v) const override {
    return ((u * static_cast<double>(layout().dimension())) + v) * r.square().sum().item<double>();
  }

 private:
  Probed loss() {
    return {.runner = runner_,
            .closure = std::cref(*task_.loss),
            .tensors = task_.parameters,
            .shape = layout().problems};
  }

  std::unique_ptr<Measurer> fused_measurer(Request request) {
    const PerceptronBatch& batch = *task_.perceptron;
    const Sampler* sampler = Sampler::of(*request.directions);
    if (sampler != nullptr && sampler->factors > 0 && !request.outputs) {
      return low_rank_measurer(std::move(request), batch, task_.options.split_batch);
    }
    // Anything that looks at the directions again needs the noise that the reduced draw leaves out.
    const bool used_once = task_.parts.rule->traits().averages && !task_.options.guess &&
                           task_.parts.learner() == nullptr;
    reduced_ =
        task_.options.reduced_draw && used_once && reduced_draw_applies(batch, *request.directions);
    return std::make_unique<PerceptronMeasurer>(std::move(request), batch, task_.ranks, reduced_);
  }

  const Task& task_;
  bool fused_;
  bool reduced_ = false;
  LossRunner runner_;
};

}  // namespace

std::unique_ptr<Variables> weight_variables(const Task& task, bool fused) {
  return std::make_unique<WeightVariables>(task, fused);
}

}  // namespace fwdgrad::detail
