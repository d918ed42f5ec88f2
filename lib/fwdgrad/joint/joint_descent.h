// Joint Descent (Zhang, "Joint Descent: Training and Tuning Simultaneously") minimises one loss
// f(x, y), in which x has a gradient and y has only values. Each iteration tosses a coin, and
// either takes a gradient step in x or an iteration of Gradientless Descent in y. Iterations grow
// with the size of y, and not with that of x.
#pragma once

#include "fwdgrad/joint/closure_optimizer.h"
#include "fwdgrad/joint/radial_search.h"
#include "fwdgrad/joint/training_step.h"

namespace fwdgrad::optim {

/// Set these by name.
struct JointDescentOptions {
  /// p. For n hyperparameters the rate holds from about 1 / (n + 1) to 1 / 2.
  double train_probability = 0.5;
  /// These three are for the search in y, as in `GLDSearchOptions`.
  double max_radius = 1;
  double min_radius = 0x1p-20;
  bool cache_loss = false;
  uint64_t seed = 0;
};

/// Wraps the optimiser that trains x. The theory is for SGD at a rate of 1 / smoothness.
///
///     torch::optim::SGD sgd(net->parameters(), 0.1);
///     optim::JointDescent jd(sgd, tuned, {.seed = 7});  // Add an Estimator to avoid backprop.
///     jd.step([&] { return loss_of(net->forward(batch), tuned["width"]); });
///
/// A step returns the loss before training, or after tuning. Within an iteration the loss must
/// depend only on x and y. A learning rate does not enter it at all: see `LookAheadTuner`.
class JointDescent : public ClosureOptimizer {
 public:
  /// `trainer` must outlive this optimiser, whose saved files include it.
  JointDescent(torch::optim::Optimizer& trainer, const Tunables& tuned,
               const JointDescentOptions& options = {}, GradientFeed feed = {});

 private:
  double iterate(const Objective& objective, detail::Tally& tally) override;
  void save_state(torch::serialize::OutputArchive& archive) const override;
  void load_state(torch::serialize::InputArchive& archive) override;

  double train_probability_;
  detail::Radii radii_;
  detail::TrainingStep training_;
  detail::RadialSearch search_;
};

}  // namespace fwdgrad::optim
