#include "fwdgrad/backends/perceptron/perceptron_measurer.h"

#include "fwdgrad/backends/perceptron/algebra_evaluator.h"
#include "fwdgrad/backends/perceptron/simd_clean_pass.h"
#include "fwdgrad/backends/perceptron/simd_measure.h"
#include "fwdgrad/core/heap.h"

namespace fwdgrad::detail {

bool reduced_draw_applies(const PerceptronBatch& batch, const Directions& directions) {
  const Sampler* sampler = Sampler::of(directions);
  return sampler != nullptr && sampler->entrywise() &&
         sampler->distribution == Distribution::kGaussian &&
         ReducedDraw::pays(batch.examples(), batch.inputs.size(1), batch.weight(0).size(0),
                           sampler->population);
}

PerceptronMeasurer::PerceptronMeasurer(Request asked, const PerceptronBatch& batch,
                                       const Ranks& ranks, bool reduced)
    : Measurer(std::move(asked)), batch_(batch), ranks_(ranks) {
  keep_freed_memory();
  const Sampler* sampler = Sampler::of(*request().directions);
  const bool dual = request().stencil.steps.empty();
#ifdef FWDGRAD_HAS_HIGHWAY
  simd_ =
      sampler != nullptr && !request().outputs && simd_applies(batch, *sampler, request().stencil);
  if (simd_) {
    pass_ = simd_clean_pass(batch, dual && batch.activation != Activation::kRelu, ranks);
  }
#endif
  if (!simd_) {
    pass_ = clean_pass(batch, dual);
  }

  if (reduced) {
    Layout layout = request().directions->layout();
    reduce(0, layout);
    for (size_t l = 1; dual && l + 1 < batch.layers(); ++l) {
      const auto& weight = batch.weight(l);
      if (ReducedDraw::pays(batch.examples(), weight.size(1), weight.size(0),
                            sampler->population)) {
        reduce(l, layout);
      }
    }
    redirect(sampler->directions(std::move(layout)));
  }
}

Measurement PerceptronMeasurer::measure(Members members, bool with_sums) {
#ifdef FWDGRAD_HAS_HIGHWAY
  if (simd_) {
    const Directions& directions = *request().directions;
    return simd_measure(batch_, pass_, Sampler::of(directions)->part(members.first, members.count),
                        directions.layout(), request().stencil);
  }
#endif
  AlgebraEvaluator evaluator(batch_, pass_, request().outputs);
  return measure_in_chunks(evaluator, members, with_sums,
                           batch_.examples() * batch_.activation_bytes());
}

void PerceptronMeasurer::lift(Measurement& measured) const {
  for (const auto& reduced : draws_) {
    const size_t layer = reduced.first;
    const Key key = Sampler::of(*request().directions)->key.fold(Purpose::kResidual);
    const int64_t inputs = batch_.weight(layer).size(1);
    const at::Tensor& small = measured.sums[2 * layer];
    const auto lift_rows = [&](int64_t first, int64_t count) {
      return reduced.second.lift(small.narrow(0, first, count), measured.slopes,
                                 layer == 0 ? key : key.fold(layer), first);
    };
    const auto sum = ranks_.by_rows(small.size(0), inputs + 1, small, lift_rows);
    measured.sums[2 * layer] = sum.narrow(1, 0, inputs);
    measured.sums[(2 * layer) + 1] = sum.select(1, inputs);
  }
}

void PerceptronMeasurer::reduce(size_t layer, Layout& layout) {
  const int64_t examples = batch_.examples();
  at::Tensor& input = pass_.noise_inputs[layer];
  const auto& draw =
      draws_.emplace(layer, ReducedDraw(input.narrow(1, 0, examples).t())).first->second;
  input = simd_ ? draw.padded_factor() : draw.factor().t();
  layout.entries[2 * layer].shape[1] = examples;
  layout.entries[(2 * layer) + 1].shape = {0};
}

}  // namespace fwdgrad::detail
