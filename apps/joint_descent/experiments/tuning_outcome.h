// Tuning the learning rate and the ELU coefficient of a 784-64-10 network while it trains, beside
// other ways to spend the same budget.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "fwdgrad/joint/look_ahead_options.h"

namespace fwdgrad::apps {

inline constexpr double kLeastElu = 0.1;
inline constexpr double kGreatestElu = 5;

enum class TuningGradient : uint8_t { kBackprop, kForward };

struct TuningProtocol {
  /// JD runs from each of these rates.
  std::set<double> starts{1e-4};
  TuningGradient gradient = TuningGradient::kBackprop;
  int64_t population = 10;
  int64_t budget = 4000;
  double bias = optim::LookAheadBoldness::of(/*estimates=*/false).bias;
  double back_off = optim::LookAheadBoldness::of(/*estimates=*/false).back_off;
  /// Whether to leave out the fixed rates.
  bool jd_only = false;
  int64_t repeats = 1;
  uint64_t seed = 0;

  [[nodiscard]] bool forward_only() const { return gradient == TuningGradient::kForward; }
};

/// The reference has figures for two.
enum class TuningDataSet : uint8_t { kMnist, kFashionMnist, kOther };

enum class TuningMethod : uint8_t {
  kJd,
  /// Eight rates share the budget equally.
  kGrid,
  /// They share a fifth of it, and the winner goes on with the rest.
  kRace,
  /// The grid's winner with the whole budget, as if it had been known in advance.
  kFixed,
  /// For FG, the best of several rates near that, each with the whole budget.
  kBestFixed,
};

std::string_view key_of(TuningMethod method);

/// The state after one of JD's iterations.
struct TuningPoint {
  double cost = 0;
  /// Whether it was a tuning round, whose loss is on validation images.
  bool round = false;
  double loss = 0;
  double rate = 0;
  double elu = 1;
};

struct TuningOutcome {
  TuningMethod method = TuningMethod::kJd;
  int64_t repeat = 0;
  double first_rate = 0;
  double last_rate = 0;
  double elu = 1;
  /// Of all that led to it, rejected rates included.
  double cost = 0;
  double validation_loss = 0;
  double test_loss = 0;
  double test_accuracy = 0;
  std::vector<TuningPoint> trace{};

  /// Such as "jd from 3" or "grid". The repeats of one thing share it.
  [[nodiscard]] std::string label() const;
};

}  // namespace fwdgrad::apps
