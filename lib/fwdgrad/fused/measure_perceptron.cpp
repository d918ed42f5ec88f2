#include "fwdgrad/fused/measure_perceptron.h"

#include <ATen/ops/constant_pad_nd.h>

#include "fwdgrad/fused/algebra_evaluator.h"
#include "fwdgrad/fused/reduced_draw.h"
#include "fwdgrad/fused/simd_sweep.h"
#include "fwdgrad/kernels/perceptron.h"

namespace fwdgrad::detail {
namespace {

int64_t perceptron_chunk(const PerceptronBatch& batch, const Layout& layout, Chunking chunking) {
  return layout.members_per_chunk(chunking, batch.examples() * batch.activation_bytes());
}

/// With a `factor`, the first layer's weight noise multiplies it in place of the inputs.
Measurement measure(const PerceptronBatch& batch, const Sampler& sampler, const Stencil& stencil,
                    const Layout& layout, const at::Tensor& factor, Chunking chunking) {
  const auto run_clean = [&](int64_t columns, bool with_derivatives) {
    CleanPass pass = clean_pass(batch, columns, with_derivatives && stencil.steps.empty());
    if (factor.defined()) {
      pass.noise_input = at::constant_pad_nd(factor.t(), {0, columns - batch.examples()});
    }
    return pass;
  };
#ifdef FWDGRAD_HAS_HIGHWAY
  if (simd_applies(batch, sampler, stencil)) {
    const int64_t vectors = (batch.examples() + kColumnMultiple - 1) / kColumnMultiple;
    const auto pass = run_clean(vectors * kColumnMultiple, batch.activation != Activation::kRelu);
    return simd_sweep(batch, pass, sampler, layout, stencil);
  }
#endif
  const auto pass = run_clean(batch.examples(), true);
  AlgebraEvaluator evaluator(batch, pass);
  return sweep(evaluator, *sampler.directions(layout), stencil,
               perceptron_chunk(batch, layout, chunking));
}

}  // namespace

bool reduced_draw_applies(const PerceptronBatch& batch, const Sampler& sampler) {
  return sampler.entrywise() && sampler.distribution == Distribution::kGaussian &&
         ReducedDraw::pays(batch.examples(), batch.inputs.size(1), batch.weight(0).size(0),
                           sampler.population);
}

Measurement measure_perceptron(const PerceptronBatch& batch, const Sampler& sampler,
                               const Stencil& stencil, bool reduced, Chunking chunking) {
  Layout layout = Layout::of(batch.parameters);
  if (!reduced) {
    return measure(batch, sampler, stencil, layout, {}, chunking);
  }

  // To the members, this is a network whose first layer has one input per example and no bias.
  const ReducedDraw draw(batch.inputs);
  layout.entries[0].shape[1] = batch.examples();
  layout.entries[1].shape = {0};
  Measurement result = measure(batch, sampler, stencil, layout, draw.factor(), chunking);

  const auto sum =
      draw.lift(result.sums[0], usable(result.slopes).norm(), sampler.key.fold(Purpose::kResidual));
  result.sums[0] = sum.narrow(1, 0, batch.inputs.size(1));
  result.sums[1] = sum.select(1, batch.inputs.size(1));
  return result;
}

Measurement measure_perceptron(const PerceptronBatch& batch, const Directions& directions,
                               const Stencil& stencil, Chunking chunking, const Adder& add,
                               bool logits) {
  const auto pass = clean_pass(batch, batch.examples(), stencil.steps.empty());
  AlgebraEvaluator evaluator(batch, pass, logits);
  return sweep(evaluator, directions, stencil,
               perceptron_chunk(batch, Layout::of(batch.parameters), chunking), add);
}

}  // namespace fwdgrad::detail
