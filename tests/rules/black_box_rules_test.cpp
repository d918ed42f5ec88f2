#include <cmath>

#include "support/testing.h"

namespace fwdgrad::testing {

TEST_CASE("NES's utilities follow the formula, and ties share theirs", "[rules]") {
  const auto weights = (std::log(3.5) - torch::arange(1, 6, at::kDouble).log()).clamp_min(0);
  const auto in_order = (weights / weights.sum()) - 0.2;
  const auto of = [](const std::vector<double>& losses) {
    return nes_utilities(torch::tensor(losses, at::kDouble));
  };
  REQUIRE(relative_gap(of({9, 7, 5, 3, -1}), in_order.flip(0)) < 1e-15);

  const auto tied = in_order.clone();
  tied.slice(0, 0, 2).fill_(in_order.slice(0, 0, 2).mean());
  tied.slice(0, 2).fill_(in_order.slice(0, 2).mean());
  REQUIRE(relative_gap(of({1, 1, NAN, INFINITY, -INFINITY}), tied) < 1e-15);
  REQUIRE_FALSE(of({2, 2, 2}).any().item<bool>());
}

TEST_CASE("BestPairs takes the step of augmented random search", "[rules]") {
  const auto x = torch::zeros({3}, at::kDouble);
  const auto estimate_with = [&](int64_t kept, const std::vector<double>& losses) {
    Estimator estimator(
        {x}, {.population = 4, .probe = Antithetic{.sigma = 0.3}, .rule = BestPairs(kept)});
    return estimator.tell(estimator.ask(), losses).dense();
  };
  const auto e = Estimator({x}, {.population = 4}).directions()->dense();
  // The losses 9, 1, 2 and 4 have a variance of 9.5. The pair with the lowest loss of all failed.
  const auto expected = ((8 * e[0]) - (2 * e[3])) / (2 * std::sqrt(9.5));
  REQUIRE(relative_gap(estimate_with(2, {9, 1, 3, 3.5, 0, NAN, 2, 4}), expected) < 1e-14);
  REQUIRE(relative_gap(estimate_with(4, {9, 1, NAN, 3, 0, INFINITY, 2, 4}), expected) < 1e-14);
  REQUIRE_FALSE(estimate_with(2, std::vector(8, 1.0)).any().item<bool>());
  REQUIRE_THROWS_WITH(estimate_with(5, {}), ContainsSubstring("needs 10 losses"));

  Estimator unpaired({x}, {.population = 4, .probe = Plain{}, .rule = BestPairs(1)});
  REQUIRE_THROWS_WITH(unpaired.estimate([&] { return x.sum(); }), ContainsSubstring("needs pairs"));
}

}  // namespace fwdgrad::testing
