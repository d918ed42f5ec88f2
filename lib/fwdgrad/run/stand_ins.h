// Evaluates a closure on stand-ins for the perturbed tensors, which the interposer hands to the
// closure's operators. A chunk of members runs in one pass, under vmap. In a lean step, a member
// runs alone, and each stand-in is made only when an operator reads it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "fwdgrad/run/chunk_plan.h"
#include "fwdgrad/run/clean_products.h"
#include "fwdgrad/run/perturbed_loss.h"
#include "fwdgrad/run/stacking.h"

namespace fwdgrad::detail {

/// Throws a `c10::Error`, and changes nothing, if the closure cannot be run in this way.
class StandInEvaluator final : public ClosureEvaluator {
 public:
  /// `dense_reasons` is as in `OffsetNoise`, and gains a reason for each tensor whose noise turns
  /// out to need forming.
  StandInEvaluator(const PerturbedLoss& perturbed, const Request& asked, const ChunkPlan& plan,
                   CleanProducts& clean, std::vector<std::string>& dense_reasons)
      : ClosureEvaluator(perturbed, asked),
        joins_steps_(plan.cheap_up_to.has_value()),
        clean_(clean),
        dense_reasons_(dense_reasons) {}

  Tangents tangents(const Chunk& chunk) override;
  at::Tensor losses(const Chunk& chunk, const std::vector<double>& steps) override;

  /// Whether it threw because no operator led from a parameter to the loss.
  [[nodiscard]] bool found_no_dependence() const { return found_no_dependence_; }

 private:
  /// Runs the closure in the pass of `stacking`, which must be open. `steps` is empty for tangents.
  at::Tensor run(const Stacking& stacking, const Chunk& chunk, at::ArrayRef<double> steps,
                 int64_t first_step = 0);

  /// Returns the tensor in `place` with the chunk's noise as its tangent, or else moved by `steps`.
  at::Tensor stand_in(const Stacking& stacking, const Chunk& chunk, size_t place,
                      at::ArrayRef<double> steps, bool is_kept);

  /// Returns the tensor in `place`, moved by `step` along the chunk's only member, whose noise is
  /// formed a block at a time. Unless the result `is_kept`, it may take the scratch memory.
  at::Tensor moved_in_blocks(const Chunk& chunk, size_t place, double step, bool is_kept);

  /// Whether all steps of ES go in one pass, which takes their memory and saves their operators.
  bool joins_steps_;
  CleanProducts& clean_;
  std::vector<std::string>& dense_reasons_;
  /// The memory of the latest large stand-in of a lean step. Freeing and allocating such blocks
  /// would fragment the heap.
  at::Tensor scratch_;
  bool read_a_tensor_ = false;
  bool found_no_dependence_ = false;
};

}  // namespace fwdgrad::detail
