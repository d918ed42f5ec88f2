// The fused backend's pass over a population: in the SIMD kernels where they apply, and otherwise
// in tensor algebra.
#pragma once

#include <map>

#include "fwdgrad/backends/perceptron/perceptron_batch.h"
#include "fwdgrad/backends/perceptron/reduced_draw.h"
#include "fwdgrad/core/shard.h"
#include "fwdgrad/core/sweep.h"
#include "fwdgrad/noise/sampler.h"

namespace fwdgrad::detail {

/// Holds what all of a step's members share. The batch and the stencil must outlive it.
class PerceptronSweep {
 public:
  /// With `reduced`, the first layer takes the reduced draw. For FG, so does each later hidden
  /// layer where that pays.
  PerceptronSweep(const PerceptronBatch& batch, const Sampler& sampler, const Stencil& stencil,
                  bool reduced, Chunking chunking, const Shard& shard = {});

  /// Of a member's noise. To the members, a reduced layer has one input per example and no bias.
  [[nodiscard]] const Layout& layout() const { return layout_; }

  /// Measures along `members.directions(layout())`, for all of the population or a part of it.
  [[nodiscard]] Measurement measure(const Sampler& members) const;

  /// Turns the whole population's sums from `layout()`'s shapes into the parameters'.
  void lift(Measurement& measured, const Shard& shard) const;

 private:
  void reduce(size_t layer);

  const PerceptronBatch& batch_;
  const Stencil& stencil_;
  Key key_;
  Chunking chunking_;
  Layout layout_;
  bool simd_ = false;
  CleanPass pass_;
  /// By layer.
  std::map<size_t, ReducedDraw> draws_;
};

/// How many members tensor algebra takes at a time.
int64_t perceptron_chunk(const PerceptronBatch& batch, const Layout& layout, Chunking chunking);

}  // namespace fwdgrad::detail
