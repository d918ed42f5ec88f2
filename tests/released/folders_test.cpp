// Folders that the apps of earlier releases wrote must go on resuming, and their settings must go
// on running.
#include "apps/mnist_compare_place.h"

namespace fwdgrad::testing {
namespace {

const fs::path kReleased = FWDGRAD_TESTS "/released/0.1.0";

/// Requires that two tables are the same, but for their timings and for the rounding of another
/// processor.
void require_same_table(const fs::path& actual, const fs::path& expected) {
  CAPTURE(actual);
  const auto rows = timeless_rows(actual);
  const auto released = timeless_rows(expected);
  REQUIRE(rows.size() == released.size());
  for (size_t i = 0; i < rows.size(); ++i) {
    for (const auto& [column, value] : released[i]) {
      if (const auto& today = rows[i].at(column); today != value) {
        CAPTURE(i, column);
        REQUIRE_THAT(std::stod(today),
                     WithinAbs(std::stod(value), 1e-3) || WithinRel(std::stod(value), 1e-3));
      }
    }
  }
}

}  // namespace

TEST_CASE("A sweep that release 0.1 stopped within a run resumes to its results", "[released]") {
  const ComparePlace place;
  fs::copy(kReleased / "interrupted_sweep", place.folder / "old", fs::copy_options::recursive);
  const auto output = place.output("--config old/settings.toml --resume --out old");
  REQUIRE_THAT(output, ContainsSubstring("from step"));
  for (const auto* name : {"results.csv", "trials.csv", "curves.csv", "accuracy.csv"}) {
    require_same_table(place.folder / "old" / name, kReleased / "finished_sweep" / name);
  }
}

TEST_CASE("Joint Descent's settings from release 0.1 run again", "[released]") {
  const Workplace place("joint_descent");
  write_tiny_dataset(place.folder / "tiny");
  place.output("mnist --out mnist --config", {kReleased / "joint_mnist/settings.toml"});
  require_same_table(place.folder / "mnist/results.csv", kReleased / "joint_mnist/results.csv");
  const auto sphere =
      place.output("sphere --out sphere --config", {kReleased / "joint_sphere/settings.toml"});
  REQUIRE_THAT(sphere, ContainsSubstring("10 of 10 claims hold"));
}

TEST_CASE("The figures' settings from release 0.1 run again", "[released]") {
  const Workplace place("paper_figures");
  place.output("--out again --config", {kReleased / "paper_figures/settings.toml"});
  REQUIRE(fs::exists(place.folder / "again/figure5.csv"));
  REQUIRE_FALSE(fs::exists(place.folder / "again/figure4.csv"));
}

}  // namespace fwdgrad::testing
