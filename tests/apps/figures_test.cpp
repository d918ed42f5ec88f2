#include <cmath>
#include <numeric>

#include "apps/paper_figures/simulator.h"
#include "apps/paper_figures/trials.h"
#include "support/catch.h"

namespace fwdgrad::testing {

TEST_CASE("A wrong method fails the claims that are about it", "[paper]") {
  // This FG+SG forgets to use its guess.
  const auto result = apps::figure7([](apps::Simulation simulation) {
    if (simulation.method == apps::Method::kSyntheticControl) {
      simulation.method = apps::Method::kForwardGradient;
    }
    return apps::run_simulation(simulation, /*seed=*/0, c10::kCPU);
  });
  for (const auto& claim : result.claims.all()) {
    CAPTURE(claim.statement, claim.expected, claim.measured);
    if (claim.statement.find("beats") == std::string::npos) {
      REQUIRE(claim.holds == (claim.statement.find("FG+SG") == std::string::npos));
    }
  }
  REQUIRE_THROWS_WITH(apps::require_all_hold(result.claims.all()), EndsWith(": 7.1, 7.2"));
}

TEST_CASE("Runs that diverge, or do not move, pass no figure", "[paper]") {
  const auto reproduce = GENERATE(apps::figure1, apps::figure3, apps::figure4, apps::figure7);
  const double loss = GENERATE(0.5, 0.0, HUGE_VAL);
  const auto result = reproduce([&](const apps::Simulation& simulation) {
    return apps::FinalLosses(simulation.learning_rates.size(),
                             std::vector(simulation.runs(), loss));
  });
  REQUIRE_THROWS_WITH(apps::require_all_hold(result.claims.all()), ContainsSubstring("not hold"));
}

TEST_CASE("Trials share no run", "[paper]") {
  const auto numbered = [](const apps::Simulation& simulation) {
    std::vector<double> runs(simulation.runs());
    std::iota(runs.begin(), runs.end(), 1);
    return apps::FinalLosses(simulation.learning_rates.size(), runs);
  };
  int64_t seen = 0;
  apps::run_trials(apps::figure3, numbered, 3, [&](int64_t trial, const auto& result) {
    REQUIRE(trial == seen++);
    REQUIRE(result.data.back().value == static_cast<double>(5 * seen));
  });
  REQUIRE(seen == 3);
}

}  // namespace fwdgrad::testing
