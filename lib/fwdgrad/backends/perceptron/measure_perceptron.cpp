#include "fwdgrad/backends/perceptron/measure_perceptron.h"

#include "fwdgrad/backends/perceptron/algebra_evaluator.h"
#include "fwdgrad/backends/perceptron/perceptron_sweep.h"
#include "fwdgrad/backends/perceptron/reduced_draw.h"

namespace fwdgrad::detail {

bool reduced_draw_applies(const PerceptronBatch& batch, const Sampler& sampler) {
  return sampler.entrywise() && sampler.distribution == Distribution::kGaussian &&
         ReducedDraw::pays(batch.examples(), batch.inputs.size(1), batch.weight(0).size(0),
                           sampler.population);
}

Measurement measure_perceptron(const PerceptronBatch& batch, const Sampler& sampler,
                               const Stencil& stencil, bool reduced, Chunking chunking,
                               const Shard& shard, bool with_sums) {
  const PerceptronSweep members(batch, sampler, stencil, reduced, chunking, shard);
  const auto meter = [&](Members some, bool /*with_sums*/) {
    return members.measure(sampler.part(some.first, some.count));
  };
  const auto combiner = [&](Members some, const at::Tensor& slopes) {
    const Layout& layout = members.layout();
    return weighted_sums(slopes, *sampler.part(some.first, some.count).directions(layout),
                         layout.members_per_chunk(chunking));
  };
  Measurement result = shard.measure(sampler.population, stencil, with_sums, meter, combiner);
  members.lift(result, shard);
  return result;
}

Measurement measure_perceptron(const PerceptronBatch& batch, const Directions& directions,
                               const Stencil& stencil, Chunking chunking, const Adder& add,
                               bool logits) {
  const auto pass = clean_pass(batch, stencil.steps.empty());
  AlgebraEvaluator evaluator(batch, pass, logits);
  return sweep(evaluator, directions, stencil,
               perceptron_chunk(batch, Layout::of(batch.parameters), chunking), add);
}

}  // namespace fwdgrad::detail
