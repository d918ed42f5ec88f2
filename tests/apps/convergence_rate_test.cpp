#include <nlohmann/json.hpp>

#include "support/workplace.h"

namespace fwdgrad::testing {

TEST_CASE("convergence_rate gives every reference rate", "[app][theory]") {
  const Workplace place("convergence_rate");
  const auto rows = read_rows(FWDGRAD_TESTS "/apps/rates.csv");
  REQUIRE(rows.size() == 60);
  for (const auto& row : rows) {
    Words flags;
    for (const std::string name :
         {"method", "distribution", "dim", "population", "alpha", "beta"}) {
      flags.insert(flags.end(), {"--" + name, row.at(name)});
    }
    CAPTURE(flags);
    // Warnings of flags that the method has no use for come first.
    const auto answer = nlohmann::json::parse(split(place.output("--json", flags), '\n').back());
    REQUIRE_THAT(answer.at("rho").get<double>(), WithinRel(std::stod(row.at("rho")), 1e-10));
  }
}

TEST_CASE("convergence_rate finds the best rate, and needs no unused flag", "[app][theory]") {
  const Workplace place("convergence_rate");
  const auto fg = nlohmann::json::parse(place.output("--method fg --dim 100 --rho 0.5 --json"));
  REQUIRE_THAT(fg.at("alpha").get<double>(), WithinRel(1.0 / 102, 1e-14));
  REQUIRE_THAT(fg.at("rho").get<double>(), WithinRel(101.0 / 102, 1e-14));
  REQUIRE(fg.at("steps") == 1403);
  REQUIRE(fg.at("population_needed") == 101);
  REQUIRE_THAT(place.output("--method bp --alpha 0.5"), ContainsSubstring("0.25 (1 - 0.75)"));
  REQUIRE_THAT(place.output("--method sg --alpha 7 --beta 0.5"), ContainsSubstring("never"));
}

TEST_CASE("convergence_rate refuses values with their rule", "[app][theory]") {
  const Workplace place("convergence_rate");
  place.require_refused("--method adam", "one of bp, fg, momentum");
  place.require_refused("--method fg", "--dim");
  place.require_refused("--dim 0", "from 1 to");
  place.require_refused("--dim 5 --alpha -1", "above 0");
  place.require_refused("--dim 5 --distribution none", "other than none");
  place.require_refused("--dim 5 --distribution orthogonal --population 6", "at most 5");
  place.require_refused("--dim 5 --intrinsic-dim 6", "from 1 to the dimension");
  place.require_refused("--method momentum --dim 5", "above 0 and at most 1");
  place.require_refused("--method momentum --dim 5 --beta 1.5", "from 0 to 1");
  place.require_refused("--method bias_cv --dim 100 --beta 0.5", "no learning rate is stable");
}

}  // namespace fwdgrad::testing
