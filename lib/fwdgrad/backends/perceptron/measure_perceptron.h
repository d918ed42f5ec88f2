// The fused backend: measures slopes of a perceptron's cross-entropy, knowing its layers.
#pragma once

#include <cstdint>

#include "fwdgrad/backends/perceptron/perceptron_batch.h"
#include "fwdgrad/core/shard.h"
#include "fwdgrad/core/sweep.h"
#include "fwdgrad/noise/sampler.h"

namespace fwdgrad::detail {

/// Whether the reduced draw is valid for this case, and cheaper than the dense one.
bool reduced_draw_applies(const PerceptronBatch& batch, const Sampler& sampler);

/// Unless `reduced`, the directions are those that `sampler` gives for the parameters. The sums
/// may be left out unless they are asked for, as `reduced` must.
Measurement measure_perceptron(const PerceptronBatch& batch, const Sampler& sampler,
                               const Stencil& stencil, bool reduced, Chunking chunking,
                               const Shard& shard = {}, bool with_sums = true);

/// Measures along any directions, in tensor algebra. With `logits`, it gives their values and
/// slopes in place of the loss's.
Measurement measure_perceptron(const PerceptronBatch& batch, const Directions& directions,
                               const Stencil& stencil, Chunking chunking, const Adder& add,
                               bool logits = false);

}  // namespace fwdgrad::detail
