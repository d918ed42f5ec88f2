#include "fwdgrad/backends/perceptron/perceptron_sweep.h"

#include "fwdgrad/backends/perceptron/algebra_evaluator.h"
#include "fwdgrad/backends/perceptron/simd_clean_pass.h"
#include "fwdgrad/backends/perceptron/simd_sweep.h"
#include "fwdgrad/core/heap.h"

namespace fwdgrad::detail {

PerceptronSweep::PerceptronSweep(const PerceptronBatch& batch, const Sampler& sampler,
                                 const Stencil& stencil, bool reduced, Chunking chunking,
                                 [[maybe_unused]] const Shard& shard)
    : batch_(batch),
      stencil_(stencil),
      key_(sampler.key.fold(Purpose::kResidual)),
      chunking_(chunking),
      layout_(Layout::of(batch.parameters)) {
  keep_freed_memory();
  const bool dual = stencil.steps.empty();
#ifdef FWDGRAD_HAS_HIGHWAY
  simd_ = simd_applies(batch, sampler, stencil);
  if (simd_) {
    pass_ = simd_clean_pass(batch, dual && batch.activation != Activation::kRelu, shard);
  }
#endif
  if (!simd_) {
    pass_ = clean_pass(batch, dual);
  }

  if (reduced) {
    reduce(0);
  }
  for (size_t l = 1; reduced && dual && l + 1 < batch.layers(); ++l) {
    const auto& weight = batch.weight(l);
    if (ReducedDraw::pays(batch.examples(), weight.size(1), weight.size(0), sampler.population)) {
      reduce(l);
    }
  }
}

Measurement PerceptronSweep::measure(const Sampler& members) const {
#ifdef FWDGRAD_HAS_HIGHWAY
  if (simd_) {
    return simd_sweep(batch_, pass_, members, layout_, stencil_);
  }
#endif
  AlgebraEvaluator evaluator(batch_, pass_);
  return sweep(evaluator, *members.directions(layout_), stencil_,
               perceptron_chunk(batch_, layout_, chunking_));
}

void PerceptronSweep::lift(Measurement& measured, const Shard& shard) const {
  for (const auto& reduced : draws_) {
    const size_t layer = reduced.first;
    const int64_t inputs = batch_.weight(layer).size(1);
    const at::Tensor& small = measured.sums[2 * layer];
    const auto lift_rows = [&](int64_t first, int64_t count) {
      return reduced.second.lift(small.narrow(0, first, count), measured.slopes,
                                 layer == 0 ? key_ : key_.fold(layer), first);
    };
    const auto sum = shard.by_rows(small.size(0), inputs + 1, small, lift_rows);
    measured.sums[2 * layer] = sum.narrow(1, 0, inputs);
    measured.sums[(2 * layer) + 1] = sum.select(1, inputs);
  }
}

void PerceptronSweep::reduce(size_t layer) {
  const int64_t examples = batch_.examples();
  at::Tensor& input = pass_.noise_inputs[layer];
  const auto& draw =
      draws_.emplace(layer, ReducedDraw(input.narrow(1, 0, examples).t())).first->second;
  input = simd_ ? draw.padded_factor() : draw.factor().t();
  layout_.entries[2 * layer].shape[1] = examples;
  layout_.entries[(2 * layer) + 1].shape = {0};
}

int64_t perceptron_chunk(const PerceptronBatch& batch, const Layout& layout, Chunking chunking) {
  return layout.members_per_chunk(chunking, batch.examples() * batch.activation_bytes());
}

}  // namespace fwdgrad::detail
