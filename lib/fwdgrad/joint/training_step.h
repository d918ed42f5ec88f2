// One step of any optimiser, on gradients from any feed.
#pragma once

#include <torch/optim/optimizer.h>

#include <string_view>
#include <vector>

#include "fwdgrad/joint/evaluations.h"
#include "fwdgrad/joint/gradient_feed.h"
#include "fwdgrad/optim/checked.h"

namespace fwdgrad::detail {

class TrainingStep {
 public:
  /// `name` is the owner's, for errors.
  TrainingStep(std::string_view name, torch::optim::Optimizer& optimizer, optim::GradientFeed feed);

  /// Returns the loss before the step. If that or its gradient is not finite, the optimiser never
  /// sees them, and the result is `kFailedLoss`. So it is if the step overflows a weight. After any
  /// failure or exception the weights are as they were, at the cost of one copy of them.
  double take(const Objective& objective, optim::Evaluations& evaluations) const;

  [[nodiscard]] torch::optim::Optimizer& optimizer() const { return *optimizer_; }

  /// These cover the optimiser and any estimator. A refusal changes neither.
  void save(torch::serialize::OutputArchive& archive) const;
  void load(torch::serialize::InputArchive& archive) const;

 private:
  double feed_and_step(const Objective& objective, optim::Evaluations& evaluations) const;
  /// The optimiser's class and the shapes in its groups.
  [[nodiscard]] std::string describe() const;

  std::string_view name_;
  torch::optim::Optimizer* optimizer_;
  optim::GradientFeed feed_;
  /// Whether the optimiser takes the bare loss, and does without `.grad`.
  bool self_fed_;
};

}  // namespace fwdgrad::detail
