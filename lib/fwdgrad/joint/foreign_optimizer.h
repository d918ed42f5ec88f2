// Lets a joint method train with an optimiser that is written in another language.
#pragma once

#include <torch/optim/optimizer.h>

#include <string>

namespace fwdgrad::detail {

/// Answers what `TrainingStep` learns of any other optimiser from its C++ class.
class ForeignOptimizer : public torch::optim::Optimizer {
 public:
  using Optimizer::Optimizer;

  [[nodiscard]] virtual std::string name() const = 0;
  /// Whether its closure only returns the loss, because it finds its own way down.
  [[nodiscard]] virtual bool measures_loss() const = 0;
  /// Drops its state, if that would repeat a failed step and it can rebuild it from nothing.
  virtual void forget_failed_step() = 0;
};

}  // namespace fwdgrad::detail
