// What a training run gave.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <utility>
#include <vector>

#include "apps/support/training/settings.h"

namespace fwdgrad::apps {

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

/// A `Diagnosis`, with the standard errors beside their values.
struct DiagnosisPoint {
  /// The steps taken before it.
  int64_t step = 0;
  double gradient_norm = 0;
  double gain = 0;
  double gain_error = 0;
  double squared_bias = 0;
  double squared_bias_error = 0;
  double variance = 0;
  double variance_error = 0;
  /// NaN if theory gives none.
  double predicted_variance = 0;
  double cosine = 0;
  double cosine_error = 0;
};

/// Its measures, under their names in files.
inline constexpr auto kDiagnosisFields =
    std::to_array<std::pair<const char*, double DiagnosisPoint::*>>({
        {"gradient_norm", &DiagnosisPoint::gradient_norm},
        {"gain", &DiagnosisPoint::gain},
        {"gain_error", &DiagnosisPoint::gain_error},
        {"squared_bias", &DiagnosisPoint::squared_bias},
        {"squared_bias_error", &DiagnosisPoint::squared_bias_error},
        {"variance", &DiagnosisPoint::variance},
        {"variance_error", &DiagnosisPoint::variance_error},
        {"predicted_variance", &DiagnosisPoint::predicted_variance},
        {"cosine", &DiagnosisPoint::cosine},
        {"cosine_error", &DiagnosisPoint::cosine_error},
    });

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
  /// Leaves out loading, evaluation, diagnoses and checkpoints.
  double train_seconds = 0;
  /// The same in processor time, summed over threads. NaN in results of release 0.1.
  double cpu_seconds = std::numeric_limits<double>::quiet_NaN();
  /// The most memory that the model and its steps took. NaN if that is not known.
  double peak_mib = std::numeric_limits<double>::quiet_NaN();
  /// Whether most of the first step's ES differences were lost to rounding.
  bool sigma_too_small = false;
  std::vector<CurvePoint> curve{};
  /// On the test set along the way, if that was asked for.
  std::vector<AccuracyPoint> accuracies{};
  /// Against backprop along the way, if that was asked for.
  std::vector<DiagnosisPoint> diagnoses{};
};

}  // namespace fwdgrad::apps
