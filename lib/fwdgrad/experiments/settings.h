// What a sweep trains, and how. The defaults are those of the paper's Figure 2, on a smaller grid.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "fwdgrad/estimator/options.h"
#include "fwdgrad/experiments/method.h"
#include "fwdgrad/theory/distribution.h"

namespace fwdgrad::detail {

/// What all runs of a sweep share.
struct Protocol {
  int64_t epochs = 3;
  int64_t batch_size = 100;
  /// 0 for no limit.
  int64_t max_steps = 0;
  double sigma = 1e-5;
  OptimizerKind optimizer = OptimizerKind::kSgd;
  double beta = 0.1;
  /// 0 to choose one for each run.
  double guess_beta = 0;
  Distribution distribution = Distribution::kGaussian;
  Backend backend = Backend::kAuto;
  uint64_t seed = 0;

  /// The steps of a run that does not diverge. An epoch's last batch may be short.
  [[nodiscard]] int64_t steps(int64_t examples) const;
};

/// One training run.
struct Run {
  Method method = Method::kBackprop;
  /// 0 for a method that draws no directions.
  int64_t population = 0;
  int64_t width = 0;
  double learning_rate = 0;
  int64_t repeat = 0;

  /// Such as "BP" or "FG, S = 10".
  [[nodiscard]] std::string series_label() const;

  /// The network's weights and biases, counted.
  [[nodiscard]] int64_t weights(int64_t inputs, int64_t classes) const {
    return ((inputs + 1) * width) + ((width + 1) * classes);
  }
};

struct Grid {
  std::vector<Method> methods{Method::kBackprop, Method::kForwardGradient,
                              Method::kEvolutionStrategy};
  std::vector<int64_t> populations{10, 100};
  std::vector<int64_t> widths{20, 200};
  std::vector<double> learning_rates{0.01, 0.1};
  int64_t repeats = 1;

  /// All of Figure 2.
  static Grid paper();

  /// Every combination, a whole repeat at a time, so that an interrupted sweep is still of use.
  [[nodiscard]] std::vector<Run> runs() const;
};

/// The step size of a run's guess, or 0 if it has none.
double guess_beta_for(const Protocol& protocol, const Run& run, int64_t inputs, int64_t classes);

std::span<const std::string_view> names(Distribution tag);
std::span<const std::string_view> names(Backend tag);

template <typename Enum>
std::string_view name_of(Enum value) {
  return names(value)[static_cast<size_t>(value)];
}

}  // namespace fwdgrad::detail
