#include "fwdgrad/estimator/weight_instruments.h"

#include "fwdgrad/backends/perceptron/measure_perceptron.h"
#include "fwdgrad/core/readout.h"

namespace fwdgrad::detail {

Measurement ClosureInstrument::measure(const Directions& directions, const Stencil& stencil,
                                       const Adder& add) {
  Measurement result = meter().measure(directions, stencil, add);
  report().loop_reason = meter().loop_reason();
  return result;
}

Measurement ClosureInstrument::measure_outputs() {
  const Readout* readout = task().readout;
  if (readout == nullptr) {
    return Instrument::measure_outputs();
  }
  const Closure outputs = [readout] { return readout->run(); };
  auto meter = meter_of(outputs, runner().run(outputs).sizes().vec());
  Measurement result = shard().measure(
      task().sampler.population, probe(), /*with_sums=*/false, [&](Members members, bool) {
        return meter.measure(SomeDirections(directions(), members), probe(), Adder());
      });
  report().loop_reason = meter.loop_reason();
  return result;
}

at::Tensor ClosureInstrument::loss_at(const at::Tensor& position) {
  return meter().loss()(layout().cast(layout().split(position)));
}

ClosureMeter ClosureInstrument::meter_of(Closure closure, std::vector<int64_t> shape) {
  return {{.runner = runner(),
           .closure = std::move(closure),
           .tensors = task().parameters,
           .shape = std::move(shape)},
          task().options.batched,
          task().chunking()};
}

ClosureMeter& ClosureInstrument::meter() {
  return meter_ ? *meter_ : meter_.emplace(meter_of(std::cref(*task().loss), layout().problems));
}

PerceptronInstrument::PerceptronInstrument(const Task& task)
    : ClosureInstrument(task), batch_(*task.perceptron) {
  report().backend = Backend::kFused;
  if (task.sampler.rank > 0 && !task.sampler.guide) {
    low_rank_.emplace(batch_, task.sampler, task.options.split_batch, task.chunking());
  }
}

Measurement PerceptronInstrument::measure_population(bool with_sums) {
  if (low_rank_) {
    return low_rank_->measure(probe(), with_sums, shard());
  }
  const Sampler& sampler = task().sampler;
  if (!sampler.entrywise()) {
    return Instrument::measure_population(with_sums);
  }
  // A second pass, for a guess or another rule, needs the noise that the reduced draw leaves out.
  report().reduced_draw = task().options.reduced_draw && with_sums && !task().options.guess &&
                          reduced_draw_applies(batch_, sampler);
  return measure_perceptron(batch_, sampler, probe(), report().reduced_draw, task().chunking(),
                            shard(), with_sums);
}

Measurement PerceptronInstrument::measure(const Directions& directions, const Stencil& stencil,
                                          const Adder& add) {
  return measure_perceptron(batch_, directions, stencil, task().chunking(), add);
}

Measurement PerceptronInstrument::measure_outputs() {
  return shard().measure(
      task().sampler.population, probe(), /*with_sums=*/false, [&](Members members, bool) {
        return measure_perceptron(batch_, SomeDirections(directions(), members), probe(),
                                  task().chunking(), Adder(), /*logits=*/true);
      });
}

std::vector<at::Tensor> PerceptronInstrument::combine(const at::Tensor& coefficients) {
  return low_rank_ ? low_rank_->combine(coefficients, shard()) : Instrument::combine(coefficients);
}

}  // namespace fwdgrad::detail
