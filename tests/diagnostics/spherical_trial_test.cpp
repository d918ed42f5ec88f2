#include <optional>
#include <sstream>

#include "support/testing.h"

namespace fwdgrad::testing {
namespace {

void require_within_errors(Measured measured, double expected) {
  REQUIRE_THAT(measured.value, WithinAbs(expected, 4.5 * measured.standard_error));
  REQUIRE(measured.standard_error < 0.05 * std::max(expected, 0.1));
}

}  // namespace

TEST_CASE("The spherical trial finds an estimator's bias, variance and best rate",
          "[diagnostics]") {
  const double scale = GENERATE(1.0, 0.5);
  uint64_t seed = 0;
  const auto result = spherical_trial(
      [&](const at::Tensor& x, const Objective& loss) {
        Estimator estimator(
            {x}, {.population = 2, .distribution = Distribution::kRademacher, .seed = ++seed});
        return scale * estimator.estimate(loss).dense();
      },
      {.dimension = 9, .population = 2, .samples = 4000});
  require_within_errors(result.squared_bias, (1 - scale) * (1 - scale));
  require_within_errors(result.variance_constant, 4 * scale * scale);
  require_within_errors(result.best_learning_rate, 0.2 / scale);
  require_within_errors(result.best_rate, 0.8);
  REQUIRE(result.plain_variance_constant == 5);
  std::ostringstream text;
  text << result;
  REQUIRE_THAT(text.str(), ContainsSubstring("0.833333"));
}

TEST_CASE("The spherical trial's standard error is the textbook one for a variance",
          "[diagnostics]") {
  torch::manual_seed(0);
  const auto result = spherical_trial(
      [](const at::Tensor& x, const Objective&) { return x + torch::randn_like(x); },
      {.dimension = 8});
  // A chi-square of 8 degrees has a variance of 16. 10,000 samples give its root to 1%.
  REQUIRE_THAT(result.variance_constant.standard_error, WithinAbs(0.04, 0.002));
}

TEST_CASE("The spherical trial reports an uphill estimator, and refuses a broken one",
          "[diagnostics]") {
  const auto trial = [](const std::function<at::Tensor(at::Tensor)>& estimate) {
    return spherical_trial(
        [&](const at::Tensor& x, const Objective&) { return estimate(x.detach()); },
        {.samples = 10});
  };
  const auto uphill = trial([](const at::Tensor& x) { return -x; });
  REQUIRE_THAT(uphill.squared_bias.value, WithinAbs(4, 1e-12));
  REQUIRE(uphill.best_rate.value == 1);
  REQUIRE_THROWS_WITH(trial([](const at::Tensor& x) { return x.sum(); }),
                      ContainsSubstring("[100]"));
  REQUIRE_THROWS_WITH(trial([](const at::Tensor& x) { return x.mul_(2); }),
                      ContainsSubstring("moved x"));
  REQUIRE_THROWS_WITH(trial([](const at::Tensor& x) { return x / 0; }),
                      ContainsSubstring("not finite"));
}

}  // namespace fwdgrad::testing
