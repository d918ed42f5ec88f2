#include "apps/mnist_compare/experiments/sweep_figures.h"

#include <algorithm>

#include "support/catch.h"

namespace fwdgrad::testing {

TEST_CASE("Diverged runs are left out of means, and marked in the figure", "[experiments]") {
  using apps::Mark, apps::Outcome;
  const apps::Run run{.method = apps::Method::kForwardGradient,
                      .population = 10,
                      .width = 20,
                      .learning_rate = 0.1};
  const std::vector<Outcome> outcomes{{.run = run, .train_loss = 1, .test_accuracy = 0.5},
                                      {.run = run, .train_loss = 8, .test_accuracy = 0.25},
                                      {.run = run, .diverged = true}};
  const auto cells = apps::cells_of(outcomes);
  REQUIRE(apps::summary_table(cells).at(1) ==
          std::vector<std::string>{"FG, S = 10", "0.1", "20", "1 of 3", "4.500", "0.3750", "0.0"});

  // The standard deviation of 0.5 and 0.25, and a pass for the loss and for each of ten tangents.
  REQUIRE(apps::tuned_table(cells).at(1).at(6) == "0.1768");
  REQUIRE(apps::tuned_table(cells).at(1).at(9) == "11");

  const auto losses = apps::width_figure(cells).panels.at(0);
  const auto only = [&](Mark mark) {
    const auto series =
        std::ranges::find(losses.series, mark, [](const auto& each) { return each.style.mark; });
    REQUIRE(series->points.size() == 1);
    return series->points[0].y;
  };
  REQUIRE(only(Mark::kDots) == 1);
  REQUIRE(only(Mark::kTriangles) == 3);
  REQUIRE(only(Mark::kCrosses) > 3);
}

}  // namespace fwdgrad::testing
