// Low-rank noise that is never formed (Sarkar et al. 2025, arXiv:2511.16652). A member's layer is
// W h + step A (R^T h) / sqrt(r), so all members share one large product with W, and the sum of
// d_s A_s R_s^T over a chunk is one more.
#pragma once

#include <cstdint>
#include <memory>

#include "fwdgrad/backends/perceptron/perceptron_batch.h"
#include "fwdgrad/core/shard.h"
#include "fwdgrad/core/sweep.h"
#include "fwdgrad/noise/sampler.h"

namespace fwdgrad::detail {

/// The factors of one step's directions, for a perceptron.
class LowRankSweep {
 public:
  /// With `split_batch`, each member sees only its own run of the examples.
  LowRankSweep(const PerceptronBatch& batch, const Sampler& sampler, bool split_batch,
               Chunking chunking);

  [[nodiscard]] Measurement measure(const Stencil& stencil, bool with_sums,
                                    const Shard& shard) const;

  /// Returns the directions summed with `coefficients`, `[S]`.
  [[nodiscard]] std::vector<at::Tensor> combine(const at::Tensor& coefficients,
                                                const Shard& shard) const;

 private:
  [[nodiscard]] Adder adder() const;
  [[nodiscard]] Shard::Combiner combiner() const;

  const PerceptronBatch& batch_;
  std::unique_ptr<Directions> factors_;
  /// That each member sees.
  int64_t examples_;
  int64_t chunk_size_;
};

}  // namespace fwdgrad::detail
