// What a training run gave.
#pragma once

#include <cstdint>
#include <limits>
#include <vector>

#include "fwdgrad/experiments/settings.h"

namespace fwdgrad::detail {

/// A run has diverged once a batch's loss passes this, or is not a number.
inline constexpr double kDivergedLoss = 100;

struct CurvePoint {
  int64_t step = 0;
  /// The mean over the batches since the point before.
  double batch_loss = 0;
};

struct AccuracyPoint {
  int64_t step = 0;
  /// Of training so far.
  double seconds = 0;
  double accuracy = 0;
};

struct Outcome {
  Run run{};
  /// 0 for a method with no guess.
  double guess_beta = 0;
  Backend backend = Backend::kTorch;
  bool diverged = false;
  /// Batches seen, including one that diverged.
  int64_t steps = 0;
  /// On the whole training and test sets, after the last step. NaN if the run diverged.
  double train_loss = std::numeric_limits<double>::quiet_NaN();
  double test_accuracy = std::numeric_limits<double>::quiet_NaN();
  double test_loss = std::numeric_limits<double>::quiet_NaN();
  /// Leaves out loading, evaluation and checkpoints.
  double train_seconds = 0;
  /// The most memory that the model and its steps took. NaN if that is not known.
  double peak_mib = std::numeric_limits<double>::quiet_NaN();
  /// Whether most of the first step's ES differences were lost to rounding.
  bool sigma_too_small = false;
  std::vector<CurvePoint> curve{};
  /// On the test set along the way, if that was asked for.
  std::vector<AccuracyPoint> accuracies{};
};

}  // namespace fwdgrad::detail
