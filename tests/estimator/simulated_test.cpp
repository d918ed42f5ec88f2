#include "support/stock_models.h"

namespace fwdgrad::testing {

TEST_CASE("Simulated FG has the moments of the real one", "[simulated]") {
  const int64_t population = GENERATE(1, 5);
  const auto x = torch::zeros({40'000, 3}, at::kDouble);
  const auto g = torch::tensor({1.0, -2.0, 0.5}, at::kDouble);
  const auto features = [&](Backend backend) {
    const auto estimate =
        Estimator({x}, {.population = population, .backend = backend, .problem_dims = 1})
            .estimate([&] { return x.matmul(g); });
    REQUIRE(estimate.backend == backend);
    const auto h = estimate.dense();
    // The last two tell the law from a Gaussian of the same covariance.
    return torch::cat(
        {h, (h.unsqueeze(1) * h.unsqueeze(2)).flatten(1), estimate.slopes.square().mean(1, true),
         h.pow(3), (h / h.norm(2, 1, true)).abs()},
        1);
  };
  REQUIRE(worst_z_score(features(Backend::kSimulated) - features(Backend::kTorch).roll(1, 0),
                        torch::zeros({})) < 4.5);
}

TEST_CASE("The simulated backend takes any module, and any population at no cost", "[simulated]") {
  const auto name = GENERATE(from_range(kStockModels));
  CAPTURE(name);
  const auto model = stock_model(name);
  Estimator estimator(*model.module,
                      {.population = int64_t{1} << 32, .backend = Backend::kSimulated});
  // The noise in each entry is |g| / 65,536.
  REQUIRE(relative_gap(estimator.estimate(model.loss()).dense(),
                       backprop(model.loss(), model.module->parameters())) < 2e-3);
}

TEST_CASE("A simulated estimate of a zero or failed gradient is zero", "[simulated]") {
  const double value = GENERATE(0.0, std::nan(""));
  const auto x = torch::full({3}, value);
  const auto estimate =
      Estimator({x}, {.backend = Backend::kSimulated}).estimate([&] { return x.square().sum(); });
  REQUIRE(estimate.dense().eq(0).all().item<bool>());
  REQUIRE(estimate.failures() == (std::isnan(value) ? 1 : 0));
}

}  // namespace fwdgrad::testing
