#include <algorithm>

#include "apps/support/report/plot.h"
#include "support/workplace.h"

namespace fwdgrad::testing {

TEST_CASE("Every claim of the paper's figures holds", "[app][paper]") {
  const Workplace place("paper_figures");
  const auto output = place.output("--out out");
  REQUIRE_THAT(output, ContainsSubstring(read_file(place.folder / "out/claims.txt")));
  for (const char* claim : {"1.1", "1.2", "1.3", "3.1", "3.2", "3.3", "4.1", "4.2", "4.3", "4.4",
                            "5.1", "5.2", "5.3", "6.1", "6.2", "7.1", "7.2", "7.3", "7.4"}) {
    REQUIRE_THAT(output, ContainsSubstring(std::string("\n") + claim + ' '));
  }
  for (const int number : {1, 3, 4, 5, 6, 7}) {
    const auto name = (place.folder / "out/figure").string() + std::to_string(number);
    REQUIRE(read_rows(name + ".csv").size() >= 700);
    if (apps::can_plot()) {
      REQUIRE(read_file(name + ".png").starts_with("\x89PNG"));
      REQUIRE_THAT(read_file(name + ".svg"), ContainsSubstring("Figure"));
    }
  }
}

TEST_CASE("paper_figures repeats from its settings, and overwrites nothing", "[app][paper]") {
  const Workplace place("paper_figures");
  place.require_refused("--figures 2", "mnist_compare --preset paper");
  place.require_refused("--figures 5,8", "from 1 to 7");
  place.output("--figures 6 --trials 2 --out first");
  place.require_refused("--figures 6 --out first", "already holds");
  REQUIRE_THAT(place.output("--config first/settings.toml --out second"),
               ContainsSubstring("2 of 2 trials"));
  REQUIRE(read_file(place.folder / "first/figure6.csv") ==
          read_file(place.folder / "second/figure6.csv"));
  REQUIRE_FALSE(fs::exists(place.folder / "second/figure5.csv"));
}

}  // namespace fwdgrad::testing
