#include "apps/mnist_compare/experiments/rate_search.h"

#include <cmath>
#include <set>
#include <vector>

#include "support/catch.h"

namespace fwdgrad::testing {
namespace {

struct Searched {
  apps::BestRate best;
  size_t trials;
};

/// Searches from 0.01 and 0.1, where accuracy peaks at `peak` and three times that diverges.
Searched search_for(double peak) {
  std::set<double> tried;
  const auto best = apps::search_rate(std::vector{0.01, 0.1}, [&](double rate) {
    REQUIRE(tried.insert(rate).second);
    const apps::Scores scores{.accuracy = 1 / (1 + std::abs(std::log(rate / peak)))};
    return rate > 3 * peak ? std::nullopt : std::optional(scores);
  });
  return {.best = best, .trials = tried.size()};
}

}  // namespace

TEST_CASE("The search finds a best rate inside, above or far below its start", "[experiments]") {
  const double peak = GENERATE(1e-6, 4e-4, 0.01, 0.03, 0.1, 0.9, 200.0);
  CAPTURE(peak);
  const auto [best, trials] = search_for(peak);
  REQUIRE(best.bracketed);
  // The nearest of rates that are at most 2.5 times apart.
  REQUIRE(std::abs(std::log(best.rate / peak)) <= std::log(2.5) / 2);
  REQUIRE((trials <= 7 || peak < 0.01 || peak > 1));
}

TEST_CASE("The search is bounded, and says when it hit the bound", "[experiments]") {
  const auto [best, trials] = search_for(GENERATE(1e-30, 1e30));
  REQUIRE_FALSE(best.bracketed);
  REQUIRE(trials == 2 + apps::kMaxExtraTrials);
}

TEST_CASE("The search climbs out of rates that all score alike", "[experiments]") {
  const auto best = apps::search_rate(std::vector{1e-4}, [](double rate) {
    return rate > 0.1 ? std::nullopt : std::optional(apps::Scores{.accuracy = 0.1});
  });
  REQUIRE(best.bracketed);
  REQUIRE(best.rate >= 0.04);
}

}  // namespace fwdgrad::testing
