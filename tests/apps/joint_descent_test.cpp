#include <set>

#include "apps/joint_descent/experiments/tuning_report.h"
#include "apps/support/report/plot.h"
#include "support/workplace.h"

namespace fwdgrad::testing {
namespace {

void require_plot(const fs::path& stem) {
  REQUIRE(fs::exists(stem.string() + ".gp"));
  if (apps::can_plot()) {
    REQUIRE(read_file(stem.string() + ".png").starts_with("\x89PNG"));
  }
}

}  // namespace

TEST_CASE("The iteration counts on the Sphere match the reference", "[app][joint]") {
  const Workplace place("joint_descent");
  const auto output = place.output("sphere --sphere-only --out out");
  REQUIRE_THAT(output, ContainsSubstring(read_file(place.folder / "out/claims.txt")));
  REQUIRE_THAT(output, ContainsSubstring("10 of 10 claims hold"));
  REQUIRE_THAT(output, ContainsSubstring("not published"));
  std::set<Words> cells;
  for (const auto& row : read_rows(place.folder / "out/results.csv")) {
    cells.insert({row.at("method"), row.at("tuned")});
  }
  REQUIRE(cells.size() == size_t{5} * 6);
  require_plot(place.folder / "out/convergence");
  require_plot(place.folder / "out/scaling");
  place.require_refused("sphere --out out", "already holds");
}

TEST_CASE("JD passes 95.5% on MNIST from a rate far too low or too high", "[app][joint]") {
  const Workplace place("joint_descent");
  REQUIRE_THAT(place.output("mnist --lr 1e-4,3 --out out"),
               ContainsSubstring("3 of 3 claims hold"));
  Words methods;
  for (const auto& row : read_rows(place.folder / "out/results.csv")) {
    methods.push_back(row.at("method"));
    REQUIRE(row.at("cost") == "4000");
    REQUIRE((std::stod(row.at("test_accuracy")) > 0.955) == (methods.back() != "grid"));
  }
  REQUIRE(methods == Words{"jd", "jd", "grid", "race", "fixed"});
  require_plot(place.folder / "out/tuning");
}

TEST_CASE("joint_descent tunes FG on other data, and repeats from its settings", "[app][joint]") {
  const Workplace place("joint_descent");
  write_tiny_dataset(place.folder / "my data");
  const auto output = place.output(
      "mnist --gradient fg --population 2 --budget 800 --bias 0.01 --seed 5 --lr 0.5 "
      "--out first --data",
      {"my data"});
  REQUIRE_THAT(output, ContainsSubstring("1 of 1 claims hold"));
  REQUIRE_THAT(read_file(place.folder / "first/settings.toml"),
               ContainsSubstring("bias = 0.01\nback-off = 0.03\n"));
  REQUIRE(read_rows(place.folder / "first/results.csv").back().at("method") == "best-fixed");
  place.output("mnist --config first/settings.toml --out second");
  for (const char* file : {"results.csv", "curves.csv"}) {
    REQUIRE(read_file(place.folder / "first" / file) == read_file(place.folder / "second" / file));
  }
  place.output("mnist --config first/settings.toml --jd-only --back-off 10 --out third");
  REQUIRE(read_rows(place.folder / "third/results.csv").size() == 1);
  REQUIRE(read_file(place.folder / "third/curves.csv") !=
          read_file(place.folder / "first/curves.csv"));
  place.require_refused("sphere --config first/settings.toml", "lr");
}

TEST_CASE("A run of FG that the tuner ruins fails a claim", "[app][joint]") {
  const auto check = [](double accuracy) {
    const std::vector<apps::TuningOutcome> runs{{.test_accuracy = 0.87},
                                                {.test_accuracy = accuracy}};
    const apps::TuningProtocol protocol{.gradient = apps::TuningGradient::kForward};
    apps::require_all_hold(apps::tuning_claims(protocol, apps::TuningDataSet::kMnist, runs).all());
  };
  REQUIRE_NOTHROW(check(0.857));
  REQUIRE_THROWS_WITH(check(GENERATE(0.49, 0.746)), ContainsSubstring("do not hold: 1"));
}

TEST_CASE("joint_descent refuses bad flags before it writes anything", "[app][joint]") {
  const Workplace place("joint_descent");
  place.require_refused("", "sphere or mnist");
  place.require_refused("cube", "sphere or mnist");
  for (const std::string rate : {"0", "nan", "11", "1e-6", "0.1,x"}) {
    place.require_refused("mnist --lr " + rate, "--lr");
  }
  place.require_refused("mnist --budget 10", "from 800");
  place.require_refused("mnist --data nowhere", "nowhere");
  REQUIRE_THAT(place.output("mnist --help"), ContainsSubstring("--gradient"));
}

}  // namespace fwdgrad::testing
