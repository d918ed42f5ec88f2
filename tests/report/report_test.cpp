#include <cmath>

#include "fwdgrad/report/output_file.h"
#include "fwdgrad/report/plot.h"
#include "fwdgrad/report/table.h"
#include "support/files.h"

namespace fwdgrad::testing {

TEST_CASE("A table's columns line up", "[report]") {
  REQUIRE(detail::format_table({{"name", "n"}, {"a", "100"}}) ==
          "name    n\n"
          "---------\n"
          "a     100\n");
}

TEST_CASE("An output file is readable as it grows, and never replaced", "[report]") {
  const TemporaryFolder folder;
  detail::OutputFile file(folder / "rows");
  file.append("first\n");
  REQUIRE_THROWS_WITH(detail::OutputFile(folder / "rows"), ContainsSubstring("exists"));
  REQUIRE(read_file(folder / "rows") == "first\n");
}

TEST_CASE("Text in a figure stays text", "[report]") {
  if (!detail::can_plot()) {
    SKIP("there is no gnuplot");
  }
  const TemporaryFolder folder;
  const std::string text = "it's `touch made` @m a_b^c \\ é";
  const detail::Axis axis{.label = text, .range = {.low = 0, .high = 2}};
  const detail::Series series{.points = {{.x = 0, .y = 1}, {.x = 1, .y = std::nan("")}}};
  detail::save_figure({.title = text,
                       .panels = {{.title = "a\nb", .x = axis, .y = axis, .series = {series}}},
                       .legend = {{.label = text}}},
                      folder.path(), "figure");

  REQUIRE_FALSE(fs::exists(folder / "made"));
  REQUIRE_THAT(read_file(folder / "figure.svg"), ContainsSubstring(text));
  REQUIRE(read_file(folder / "figure.png").starts_with("\x89PNG"));
}

}  // namespace fwdgrad::testing
