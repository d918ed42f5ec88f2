#include <ATen/TensorOperators.h>

#include "fwdgrad/core/readout.h"
#include "fwdgrad/estimator/variables.h"
#include "fwdgrad/fused/activation_evaluator.h"
#include "fwdgrad/noise/held.h"
#include "fwdgrad/runtime/process_switches.h"

namespace fwdgrad::detail {
namespace {

class UnitMeasurer final : public Measurer {
 public:
  UnitMeasurer(Request request, ActivationEvaluator& evaluator, int64_t activation_bytes)
      : Measurer(std::move(request)), evaluator_(evaluator), activation_bytes_(activation_bytes) {}

  Measurement measure(Members members, bool with_sums) override {
    auto measured = evaluator_.measure_in_kernels(request(), members);
    return measured
               ? *std::move(measured)
               : measure_in_chunks(evaluator_, members, with_sums, chunk_size(activation_bytes_));
  }

 private:
  ActivationEvaluator& evaluator_;
  int64_t activation_bytes_;
};

class UnitVariables final : public Variables {
 public:
  explicit UnitVariables(const Task& task)
      : task_(task), evaluator_(*task.perceptron, task.options.perturb) {
    if (!std::holds_alternative<Dual>(task.options.probe)) {
      full_precision_.emplace();
    }
  }

  [[nodiscard]] const Layout& layout() const override { return evaluator_.layout(); }

  GuessContext context() override {
    const auto loss_at = [this](const at::Tensor& position) {
      const auto offsets = position - layout().join(evaluator_.position());
      const HeldDirections along(layout(), layout().split(offsets.unsqueeze(0)));
      return evaluator_.losses(along.chunk({}, /*lazily=*/false), {1})[0][0];
    };
    return {.position = layout().join(evaluator_.position()),
            .loss_at = loss_at,
            .gate = layout().join(evaluator_.gates()),
            .targets = task_.readout->wanted(evaluator_.logits()),
            .output_error = task_.readout->error(evaluator_.logits())};
  }

  std::unique_ptr<Measurer> measurer(Request request) override {
    const PerceptronBatch& batch = *task_.perceptron;
    return std::make_unique<UnitMeasurer>(std::move(request), evaluator_,
                                          batch.examples() * batch.activation_bytes());
  }

  void finish(const WeightedSum& sum, GradientWriter& writer, Estimate& estimate) override {
    writer.write(LazyTensor::of(evaluator_.gradients(whole_tensors(sum.gradients))));
    estimate.loss = sum.measured.loss.mean();
    estimate.backend = Backend::kFused;
    estimate.per_example = true;
  }

  [[nodiscard]] std::optional<double> variance(const at::Tensor& r, double u,
                                               double v) const override {
    // Examples are independent, and each adds delta (h, 1)^T / B to a layer's gradient.
    const auto parts = layout().split(r);
    const auto squares = r.square().sum(1);
    double total = 0;
    for (size_t l = 0; l < parts.size(); ++l) {
      const auto of_delta = (u * squares * evaluator_.delta_gain(l)) +
                            (v * evaluator_.delta(l, parts[l]).square().sum(1));
      total += (of_delta * (evaluator_.inputs()[l].square().sum(1) + 1)).mean().item<double>();
    }
    return total / static_cast<double>(r.size(0));
  }

 private:
  const Task& task_;
  std::optional<FullPrecisionKernels> full_precision_;
  ActivationEvaluator evaluator_;
};

}  // namespace

std::unique_ptr<Variables> unit_variables(const Task& task) {
  return std::make_unique<UnitVariables>(task);
}

}  // namespace fwdgrad::detail
