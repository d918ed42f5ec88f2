// The fused backend on a perceptron's weights. It measures in the SIMD kernels where they apply,
// and otherwise in tensor algebra.
#pragma once

#include <map>

#include "fwdgrad/backends/perceptron/perceptron_batch.h"
#include "fwdgrad/backends/perceptron/reduced_draw.h"
#include "fwdgrad/core/measurer.h"
#include "fwdgrad/distributed/ranks.h"

namespace fwdgrad::detail {

/// Whether the reduced draw is valid for these directions, and cheaper than the dense one.
bool reduced_draw_applies(const PerceptronBatch& batch, const Directions& directions);

/// Holds the unperturbed pass, which all members share. The batch and the ranks must outlive it.
class PerceptronMeasurer final : public Measurer {
 public:
  /// With `reduced`, the first layer takes the reduced draw. For FG, so does each later hidden
  /// layer where that pays. The directions are then replaced by smaller ones, in which a reduced
  /// layer has one input for each example and no bias.
  PerceptronMeasurer(Request asked, const PerceptronBatch& batch, const Ranks& ranks, bool reduced);

  Measurement measure(Members members, bool with_sums) override;
  void lift(Measurement& measured) const override;

 private:
  /// Factorises one layer's inputs, and gives the layer its smaller shape in `layout`.
  void reduce(size_t layer, Layout& layout);

  const PerceptronBatch& batch_;
  const Ranks& ranks_;
  bool simd_ = false;
  CleanPass pass_;
  /// By layer.
  std::map<size_t, ReducedDraw> draws_;
};

}  // namespace fwdgrad::detail
