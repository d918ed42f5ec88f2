// What the optimisers that compare values of the loss have in common.
#pragma once

#include <torch/optim/optimizer.h>

#include <string>
#include <string_view>
#include <vector>

#include "fwdgrad/joint/block.h"
#include "fwdgrad/joint/evaluations.h"

namespace fwdgrad::optim {

/// The base of Gradientless Descent and Joint Descent, by which a program can hold any of them.
class ClosureOptimizer : public torch::optim::Optimizer {
 public:
  /// Takes one iteration, and returns what `descend` does as a float64 scalar. `closure` only
  /// returns the loss, and does not call `backward`.
  at::Tensor step(LossClosure closure) override;

  /// Takes one iteration, and returns a loss that it measured, or infinity if that was not finite.
  /// If the loss throws, no trial point is left in the variables, and the iteration is not used up.
  double descend(const Objective& objective);

  [[nodiscard]] int64_t iterations() const { return tally_.iterations; }
  [[nodiscard]] const Evaluations& evaluations() const { return tally_.evaluations; }

  /// A file holds the seed, the counts, the method's state and any `Hyperparameters`, but no other
  /// option. One for another class, other variables or a newer format is refused, and changes
  /// nothing.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 private:
  friend class AcceleratedJointDescent;
  friend class GLDFast;
  friend class GradientlessDescent;
  friend class JointDescent;

  /// Each block becomes a parameter group, and only the last may hold `Hyperparameters`. Throws if
  /// one is empty, or if two share a tensor.
  ClosureOptimizer(std::string_view name, std::vector<detail::Block> blocks, uint64_t seed);

  [[nodiscard]] const detail::Block& block(size_t index) const { return blocks_[index]; }

  virtual double iterate(const Objective& objective, detail::Tally& tally) = 0;
  virtual void save_state(torch::serialize::OutputArchive& archive) const = 0;
  /// Any refusal must come before any change.
  virtual void load_state(torch::serialize::InputArchive& archive) = 0;

  [[nodiscard]] ArchiveHeader header() const;

  std::string_view name_;
  std::vector<detail::Block> blocks_;
  detail::Tally tally_;
};

}  // namespace fwdgrad::optim
