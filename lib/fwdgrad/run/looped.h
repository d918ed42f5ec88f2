// Evaluates a closure one member at a time, on the parameters themselves.
#pragma once

#include <vector>

#include "fwdgrad/run/perturbed_loss.h"

namespace fwdgrad::detail {

/// The plain way, which the others are tested against. The parameters themselves carry each tangent
/// or perturbation, so the closure may do anything with them, even read their memory. They have
/// their own bits back afterwards, also if the closure throws.
class LoopedEvaluator final : public ClosureEvaluator {
 public:
  LoopedEvaluator(const PerturbedLoss& perturbed, const Request& asked)
      : ClosureEvaluator(perturbed, asked) {}

  Tangents tangents(const Chunk& chunk) override;
  at::Tensor losses(const Chunk& chunk, const std::vector<double>& steps) override;
};

}  // namespace fwdgrad::detail
