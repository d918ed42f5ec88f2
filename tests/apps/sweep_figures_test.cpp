#include "apps/mnist_compare/experiments/sweep_figures.h"

#include <algorithm>
#include <set>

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

TEST_CASE("Twenty methods are drawn in sections, each with backprop", "[experiments]") {
  std::vector<apps::Outcome> outcomes(20);
  for (size_t i = 0; i < outcomes.size(); ++i) {
    outcomes[i].run.method = static_cast<apps::Method>(i);
  }
  const auto sections = apps::in_sections(apps::cells_of(outcomes));
  REQUIRE(sections.size() == 4);
  std::multiset<apps::Method> drawn;
  for (const auto& cells : sections) {
    REQUIRE(cells.size() <= 1 + apps::kColouredGroups);
    for (size_t i = 0; i < cells.size(); ++i) {
      REQUIRE(cells[i].series == i);
      drawn.insert(cells[i].run.method);
    }
  }
  for (const auto& outcome : outcomes) {
    REQUIRE(drawn.count(outcome.run.method) == (&outcome == outcomes.data() ? 4 : 1));
  }
}

TEST_CASE("A line through tuned runs goes from width to width in order", "[experiments]") {
  const std::vector<apps::Outcome> outcomes{{.run = {.width = 10, .learning_rate = 0.1}},
                                            {.run = {.width = 20, .learning_rate = 0.4}},
                                            {.run = {.width = 40, .learning_rate = 0.2}}};
  const auto figure = apps::width_figure(apps::cells_of(outcomes), /*tuned=*/true);
  const auto& points = figure.panels.at(0).series.at(0).points;
  REQUIRE(points.size() == 3);
  REQUIRE(std::ranges::is_sorted(points, {}, &apps::Point::x));
}

TEST_CASE("Widths stand to scale, unless that would run them together", "[experiments]") {
  const auto axis_of = [](int64_t first, int64_t second) {
    const std::vector<apps::Outcome> outcomes{
        {.run = {.width = first}}, {.run = {.width = second}}, {.run = {.width = 1000}}};
    return apps::width_figure(apps::cells_of(outcomes)).panels.at(0).x;
  };
  REQUIRE(axis_of(20, 50).ticks.at(1).position == 50);
  const auto axis = axis_of(8, 9);
  REQUIRE(axis.label == "hidden width, not to scale");
  REQUIRE(axis.ticks.at(1).label == "9");
  REQUIRE_THAT(axis.ticks[1].position / axis.ticks[0].position,
               WithinRel(axis.ticks[2].position / axis.ticks[1].position, 1e-12));
}

}  // namespace fwdgrad::testing
