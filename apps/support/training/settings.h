// What a sweep trains, and how. The defaults are those of the paper's Figure 2, on a smaller grid.
#pragma once

#include <compare>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "apps/support/training/method.h"
#include "fwdgrad/estimator/options.h"
#include "fwdgrad/theory/distribution.h"

namespace fwdgrad::apps {

inline constexpr std::string_view kMlpModel = "mlp";
inline constexpr std::string_view kCnnModel = "cnn";

enum class Schedule : uint8_t { kConstant, kCosine };

/// What all runs of a sweep share.
struct Protocol {
  /// `kMlpModel`, `kCnnModel`, or the path of a TorchScript file.
  std::string model{kMlpModel};
  /// The hidden layers of a built-in model.
  int64_t depth = 1;
  int64_t epochs = 3;
  int64_t batch_size = 100;
  /// 0 for no limit.
  int64_t max_steps = 0;
  double sigma = 1e-5;
  OptimizerKind optimizer = OptimizerKind::kSgd;
  Schedule schedule = Schedule::kConstant;
  double beta = 0.1;
  /// 0 to choose one for each run.
  double guess_beta = 0;
  /// Of the low-rank methods' noise.
  int64_t rank = 1;
  /// SOFO's, as a share of the largest curvature.
  double damping = 1e-3;
  Distribution distribution = Distribution::kGaussian;
  Backend backend = Backend::kAuto;
  uint64_t seed = 0;

  /// The steps of a run that does not diverge. An epoch's last batch may be short.
  [[nodiscard]] int64_t steps(int64_t examples) const;

  /// What the learning rate is multiplied by once `done` of `all` steps have been taken.
  [[nodiscard]] double rate_factor(int64_t done, int64_t all) const;

  [[nodiscard]] bool model_is_file() const { return model != kMlpModel && model != kCnnModel; }
};

/// One training run.
struct Run {
  Method method = Method::kBackprop;
  /// 0 for a method that draws no directions.
  int64_t population = 0;
  /// 0 for a model from a file.
  int64_t width = 0;
  double learning_rate = 0;
  int64_t repeat = 0;

  /// Such as "BP" or "FG, S = 10". It says if the run's `backend` only simulates the method.
  [[nodiscard]] std::string series_label(Backend backend) const;

  auto operator<=>(const Run&) const = default;
};

struct Grid {
  std::vector<Method> methods{Method::kBackprop, Method::kForwardGradient,
                              Method::kEvolutionStrategy};
  std::vector<int64_t> populations{10, 100};
  std::vector<int64_t> widths{20, 200};
  std::vector<double> learning_rates{0.01, 0.1};
  int64_t repeats = 1;

  /// Every combination, a whole repeat at a time, so that an interrupted sweep is still of use.
  [[nodiscard]] std::vector<Run> runs() const;
};

std::span<const std::string_view> names(Distribution tag);
std::span<const std::string_view> names(Backend tag);
std::span<const std::string_view> names(Schedule tag);
std::span<const std::string_view> names(Exchange tag);

template <typename Enum>
std::string_view name_of(Enum value) {
  return names(value)[static_cast<size_t>(value)];
}

}  // namespace fwdgrad::apps
