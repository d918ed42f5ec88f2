#include <cmath>
#include <set>

#include "apps/support/report/csv_log.h"
#include "apps/support/report/output_file.h"
#include "apps/support/report/page_layout.h"
#include "apps/support/report/plot.h"
#include "apps/support/report/table.h"
#include "support/file_size_limit.h"
#include "support/files.h"

namespace fwdgrad::testing {

TEST_CASE("A table's columns line up", "[report]") {
  REQUIRE(apps::format_table({{"name", "n"}, {"a", "100"}}) ==
          "name    n\n"
          "---------\n"
          "a     100\n");
}

TEST_CASE("An output file is readable as it grows, and never replaced", "[report]") {
  const TemporaryFolder folder;
  apps::OutputFile file(folder / "rows");
  file.append("first\n");
  REQUIRE_THROWS_WITH(apps::OutputFile(folder / "rows"), ContainsSubstring("exists"));
  REQUIRE(read_file(folder / "rows") == "first\n");
}

TEST_CASE("A write that does not fit leaves the file as it was", "[report]") {
  const TemporaryFolder folder;
  apps::OutputFile file(folder / "rows");
  file.append("first\n");
  with_file_size_limit(10, [&] {
    REQUIRE_THROWS_WITH(file.append("second\n"), ContainsSubstring("rows"));
    REQUIRE_THROWS_WITH(apps::replace_file(folder / "rows", "a longer text"),
                        ContainsSubstring("cannot write"));
  });
  file.append("third\n");
  REQUIRE(read_file(folder / "rows") == "first\nthird\n");
  REQUIRE(std::distance(fs::directory_iterator(folder.path()), {}) == 1);
}

TEST_CASE("A CSV log carries on under its own columns, and refuses damage", "[report]") {
  const TemporaryFolder folder;
  const auto path = folder / "log.csv";
  const auto open = [&] { return apps::CsvLog(path, "a,b,c", [](const auto&, bool) {}); };
  write_file(path, "b,a\n2,1\n4,3\n,5\n8");
  open().append(std::vector{apps::CsvRow{{"a", "7"}, {"b", "8"}, {"c", "9"}}},
                [](const auto& row) { return row.at("a") == "3"; });
  REQUIRE(read_file(path) == "b,a\n2,1\n,5\n8,7\n");

  for (const auto* damaged : {"a,b\n1\n2,2\n", "a,z\n", "a,a\n", "a,b\r1,2\r", "my notes"}) {
    write_file(path, damaged);
    REQUIRE_THROWS_WITH(open(), ContainsSubstring("cannot carry on from line"));
    REQUIRE(read_file(path) == damaged);
  }
}

TEST_CASE("A picture that does not fit is an error, and the old one stays", "[report]") {
  if (!apps::can_plot()) {
    SKIP("there is no gnuplot");
  }
  const TemporaryFolder folder;
  const apps::Axis axis{.range = {.low = 0, .high = 2}};
  write_file(folder / "figure.png", "old");
  with_file_size_limit(2000, [&] {
    REQUIRE_THROWS_WITH(
        apps::save_figure({.panels = {{.x = axis, .y = axis}}}, folder.path(), "figure"),
        ContainsSubstring("gnuplot"));
  });
  REQUIRE(read_file(folder / "figure.png") == "old");
}

TEST_CASE("Panels wrap to fit a screen, and spread out before a picture is too tall", "[report]") {
  const apps::Figure wide{.columns = 10, .panels = std::vector<apps::Panel>(20)};
  const auto page = apps::lay_out({&wide, 1});
  REQUIRE(page.width < 1920);
  const auto& boxes = page.sections.at(0).panels;
  std::set<std::pair<double, double>> corners;
  for (size_t i = 0; i < 10; ++i) {
    REQUIRE(boxes[i + 10].left == boxes[i].left);
    REQUIRE(boxes[i + 10].top - boxes[i].top == boxes[10].top - boxes[0].top);
    corners.insert({{boxes[i].left, boxes[i].top}, {boxes[i + 10].left, boxes[i + 10].top}});
  }
  REQUIRE(corners.size() == 20);

  const apps::Figure tall{.columns = 3, .panels = std::vector<apps::Panel>(300)};
  REQUIRE(apps::lay_out({&tall, 1}).height < 32767);  // Cairo draws no more.
}

TEST_CASE("Text in a figure stays text", "[report]") {
  if (!apps::can_plot()) {
    SKIP("there is no gnuplot");
  }
  const TemporaryFolder folder;
  const std::string text = "it's `touch made` @m a_b^c \\ é";
  const apps::Axis axis{.label = text, .range = {.low = 0, .high = 2}};
  const apps::Series series{.points = {{.x = 0, .y = 1}, {.x = 1, .y = std::nan("")}}};
  apps::save_figure({.title = text,
                     .panels = {{.title = "a\nb", .x = axis, .y = axis, .series = {series}}},
                     .legend = {{.label = text}}},
                    folder.path(), "figure");

  REQUIRE_FALSE(fs::exists(folder / "made"));
  REQUIRE_THAT(read_file(folder / "figure.svg"), ContainsSubstring(text));
  REQUIRE(read_file(folder / "figure.png").starts_with("\x89PNG"));
}

}  // namespace fwdgrad::testing
