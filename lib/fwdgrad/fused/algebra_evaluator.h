// The fused backend in tensor algebra, a chunk of members at a time. It serves GPUs, and whatever
// the SIMD kernels do not cover.
#pragma once

#include "fwdgrad/core/measurer.h"
#include "fwdgrad/fused/perceptron_batch.h"

namespace fwdgrad::detail {

/// `pass` must have no padding, and its derivatives if `tangents` is to be called. With `logits`,
/// it evaluates those, as `[examples, classes]`, in place of the loss.
class AlgebraEvaluator final : public Evaluator {
 public:
  AlgebraEvaluator(const PerceptronBatch& batch, const CleanPass& pass, bool logits = false)
      : batch_(batch), pass_(pass), logits_(logits) {}

  at::Tensor centre() override { return logits_ ? pass_.before.back().t() : pass_.loss; }
  Tangents tangents(const Chunk& chunk) override;
  at::Tensor losses(const Chunk& chunk, const std::vector<double>& steps) override;

 private:
  const PerceptronBatch& batch_;
  const CleanPass& pass_;
  bool logits_;
};

}  // namespace fwdgrad::detail
