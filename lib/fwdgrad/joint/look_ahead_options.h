// The constants of the look-ahead tuner. The defaults were chosen for SGD with backprop.
#pragma once

#include <cstdint>

namespace fwdgrad::optim {

/// Set these by name. A radius is how far a round moves ln(rate).
struct LookAheadOptions {
  /// C, the cost of the whole run. A training step costs 1.
  double budget = 4000;
  /// The cost of one validation loss. A round costs 3 (look_ahead_steps + validation_cost).
  double validation_cost = 8.0 / 3;
  int64_t look_ahead_steps = 8;
  double min_learning_rate = 1e-5;
  double max_learning_rate = 10;
  /// The standard deviation of d in each other hyperparameter, on its own scale.
  double spread = 0.05;

  /// The warm-up: coarse rounds, then fine ones, which have no bias and keep no weights.
  int64_t coarse_rounds = 7;
  double coarse_radius = 1.5;
  int64_t fine_rounds = 2;
  double fine_radius = 0.5;
  /// Multiplies the rate after a warm-up, whose greedy choice is close to instability.
  double back_off = 0.5;

  /// After that, an iteration is a training step or else a round that keeps its winner's weights.
  double train_probability = 0.99;
  double radius = 0.2;
  /// tau at the start. It falls to zero as the budget is spent.
  double bias = 0.15;
  uint64_t seed = 0;
};

}  // namespace fwdgrad::optim
