// The constants of the look-ahead tuner. The defaults were chosen for SGD on MNIST.
#pragma once

#include <cstdint>
#include <optional>

namespace fwdgrad::optim {

/// How boldly the tuner raises the rate, unless its options say otherwise.
struct LookAheadBoldness {
  double back_off;
  double bias;

  /// An estimator's noise does its harm over hundreds of steps, which a short trial cannot see. Its
  /// constants were chosen on validation loss, for FG with 10 directions.
  static constexpr LookAheadBoldness of(bool estimates) {
    return {.back_off = estimates ? 0.03 : 0.5, .bias = estimates ? 0 : 0.15};
  }
};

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
  std::optional<double> back_off{};

  /// After that, an iteration is a training step or else a round that keeps its winner's weights.
  double train_probability = 0.99;
  double radius = 0.2;
  /// tau at the start. It falls to zero as the budget is spent.
  std::optional<double> bias{};
  uint64_t seed = 0;
};

}  // namespace fwdgrad::optim
