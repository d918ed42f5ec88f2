// The fused backend: measures slopes of a perceptron's cross-entropy, knowing its layers.
#pragma once

#include <cstdint>

#include "fwdgrad/core/sweep.h"
#include "fwdgrad/directions/sampler.h"
#include "fwdgrad/fused/perceptron_batch.h"

namespace fwdgrad::detail {

/// Whether the reduced draw is valid for this case, and cheaper than the dense one.
bool reduced_draw_applies(const PerceptronBatch& batch, const Sampler& sampler);

/// Unless `reduced`, the directions are those that `sampler` gives for the parameters. A
/// `chunk_size` of 0 chooses one.
Measurement measure_perceptron(const PerceptronBatch& batch, const Sampler& sampler,
                               const Stencil& stencil, bool reduced, int64_t chunk_size);

/// Measures along any directions, in tensor algebra.
Measurement measure_perceptron(const PerceptronBatch& batch, const Directions& directions,
                               const Stencil& stencil, int64_t chunk_size);

}  // namespace fwdgrad::detail
