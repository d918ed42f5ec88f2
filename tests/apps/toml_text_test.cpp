#include "apps/support/toml_text.h"

#include "support/catch.h"

namespace fwdgrad::testing {
namespace {

std::vector<std::string> values_in(const std::string& text) {
  const auto settings = apps::parse_settings(text);
  REQUIRE(settings.size() == 1);
  return settings.front().values;
}

}  // namespace

TEST_CASE("Settings are the same in any of TOML's spellings", "[toml]") {
  const std::string text = GENERATE("lrs = [0.01, 1000]", "lrs = [\n  0.01, # low\n  1_000\n]",
                                    "lrs = [\n1e-2,\n1e3,\n] # rates\n",
                                    "\xEF\xBB\xBF# caf\xE9\r\n\"lrs\" = [+0.01, 0x3E8]\r\n",
                                    "# Note\rlrs = ['0.01', 1000.0]\r");
  CAPTURE(text);
  REQUIRE(values_in(text) == std::vector<std::string>{"0.01", "1000"});
}

TEST_CASE("What is not TOML, or is no setting, is refused with its line", "[toml]") {
  const std::string line =
      GENERATE("seed = 2", "tune =", "tune", "optimizer = adam", "rank = 010", "lrs = 0.1, 0.2",
               "[sweep]", "sweep.rank = 1", "lrs = []", "lrs = [[1]]", "data = 2024-01-02");
  CAPTURE(line);
  REQUIRE_THROWS_WITH(apps::parse_settings("seed = 1\r\n" + line + "\r\n"),
                      ContainsSubstring("line 2: "));
}

TEST_CASE("A value is read back as it was written", "[toml]") {
  for (const std::string text :
       {"", "a\"\\\n\t\x1b#", "é 数据", "\xff\xc3", "\xef\x9e\x80", "\nseed = 1"}) {
    CAPTURE(text);
    REQUIRE(values_in(apps::toml_line("data", text)) == std::vector{text});
  }
  REQUIRE(apps::toml_value("é") == "\"é\"");
  REQUIRE(apps::toml_value("\xff") == R"("\uF7FF")");
  REQUIRE(apps::toml_value(std::vector{0.1, 1e-5, 3.0}) == "[0.1, 1e-05, 3.0]");
  REQUIRE(apps::toml_value(~uint64_t{0}) == "\"18446744073709551615\"");
}

TEST_CASE("Seeds and paths that release 0.1 wrote outside TOML still load", "[toml][released]") {
  REQUIRE(values_in("# Written\nseed = 18446744073709551615\n").at(0) == "18446744073709551615");
  REQUIRE(values_in("data = \"/caf\xE9/\\u001B\"\n").at(0) == "/caf\xE9/\x1B");
}

}  // namespace fwdgrad::testing
