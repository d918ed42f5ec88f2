// Activation perturbation on the fused backend.
#pragma once

#include "fwdgrad/backends/perceptron/activation_evaluator.h"
#include "fwdgrad/estimator/instrument.h"

namespace fwdgrad::detail {

class ActivationInstrument final : public Instrument {
 public:
  explicit ActivationInstrument(const Task& task);

  Measurement measure(const Directions& directions, const Stencil& stencil,
                      const Adder& add) override;
  [[nodiscard]] std::optional<double> variance(const at::Tensor& r, double u,
                                               double v) const override;

 protected:
  Measurement measure_members(Members members, bool with_sums) override;
  GuessContext view() override;
  at::Tensor loss_at(const at::Tensor& position) override;
  std::vector<at::Tensor> to_parameters(std::vector<at::Tensor> gradients) override;

 private:
  ActivationEvaluator evaluator_;
};

}  // namespace fwdgrad::detail
