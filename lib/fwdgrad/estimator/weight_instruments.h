// The instruments whose variables are the weights.
#pragma once

#include <optional>

#include "fwdgrad/backends/perceptron/low_rank.h"
#include "fwdgrad/backends/torch/closure_meter.h"
#include "fwdgrad/estimator/instrument.h"

namespace fwdgrad::detail {

/// The torch backend.
class ClosureInstrument : public Instrument {
 public:
  explicit ClosureInstrument(const Task& task) : Instrument(task) {}

  Measurement measure(const Directions& directions, const Stencil& stencil,
                      const Adder& add) override;
  Measurement measure_outputs() override;

 protected:
  at::Tensor loss_at(const at::Tensor& position) override;

 private:
  ClosureMeter meter_of(Closure closure, std::vector<int64_t> shape);
  ClosureMeter& meter();

  std::optional<ClosureMeter> meter_;
};

/// The fused backend.
class PerceptronInstrument final : public ClosureInstrument {
 public:
  explicit PerceptronInstrument(const Task& task);

  Measurement measure_population(bool with_sums) override;
  Measurement measure(const Directions& directions, const Stencil& stencil,
                      const Adder& add) override;
  Measurement measure_outputs() override;
  std::vector<at::Tensor> combine(const at::Tensor& coefficients) override;

 private:
  const PerceptronBatch& batch_;
  std::optional<LowRankSweep> low_rank_;
};

}  // namespace fwdgrad::detail
