// The fused backend on a CPU. Each thread takes a fixed block of members. For each it draws the
// noise, reads the slope, and adds their product to a `RunningSum` of its own.
#pragma once

#include "fwdgrad/core/measurer.h"
#include "fwdgrad/fused/perceptron_batch.h"
#include "fwdgrad/noise/sampler.h"

namespace fwdgrad::detail {

/// Whether the SIMD kernels cover this case.
bool simd_applies(const PerceptronBatch& batch, const Sampler& sampler, const Stencil& stencil);

/// Measures along `sampler.directions(layout)`, and sums them. `pass` must be padded as by
/// `simd_clean_pass`. A bias of size 0 in `layout` marks a layer whose draw is reduced.
Measurement simd_measure(const PerceptronBatch& batch, const CleanPass& pass,
                         const Sampler& sampler, const Layout& layout, const Stencil& stencil);

/// The unperturbed pass with a row for each example, and a loss for each.
struct PassByExample {
  at::TensorList before;
  at::TensorList derivatives;
  at::Tensor losses;
};

/// The same with noise on every layer's output, and each example a problem of its own.
Measurement simd_measure(const PerceptronBatch& batch, const PassByExample& pass,
                         const Sampler& sampler, const Layout& layout, const Stencil& stencil);

/// The same for a linear function whose `gradient` has a tensor for each entry of `layout`, with
/// one of `shifts` added to each member's slope.
Measurement simd_measure_linear(at::TensorList gradient, const at::Tensor& shifts,
                                const Sampler& sampler, const Layout& layout);

}  // namespace fwdgrad::detail
