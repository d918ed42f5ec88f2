#include <set>

#include "apps/mnist_compare_place.h"

namespace fwdgrad::testing {
namespace {

double number_at(const Row& row, const char* column) { return std::stod(row.at(column)); }

}  // namespace

TEST_CASE("Every method past the paper's learns MNIST, with no true gradient", "[app][mnist]") {
  const std::string methods =
      GENERATE("fg-activation,es-activation,fg-range,fg-transpose,fg-projected --lrs 0.1",
               "fg+learned,bfg-learned,fg-range+learned --lrs 0.1",
               "fg-lowrank,es-lowrank,es-guided --lrs 0.01", "sofo --lrs 0.1");
  const auto rows =
      ComparePlace().results("--widths 20 --populations 10 --max-steps 400 --methods " + methods);
  REQUIRE(rows.size() == split(methods, ',').size());
  for (const auto& row : rows) {
    CAPTURE(row.at("method"));
    REQUIRE(row.at("true_gradient") == "no");
    REQUIRE(number_at(row, "test_accuracy") > 0.5);  // Chance is 0.1.
  }
}

TEST_CASE("The best preset is forward-only, and soon passes plain FG's limit", "[app][mnist]") {
  const auto rows = ComparePlace().results("--preset best --max-steps 300");
  REQUIRE(rows.size() == 1);
  REQUIRE(rows[0].at("true_gradient") == "no");
  REQUIRE(number_at(rows[0], "population") <= 4);
  REQUIRE(number_at(rows[0], "test_accuracy") > 0.92);
}

TEST_CASE("Every method that needs no perceptron trains the CNN", "[app]") {
  const auto rows = ComparePlace().results(
      "--data tiny --model cnn --widths 3 --populations 4 --lrs 0.01 --sigma 0.001 --methods "
      "fg-activation,es-activation,fg-projected,fg-lowrank,es-lowrank,es-guided,fg+learned,"
      "bfg-learned,sofo");
  std::set<std::string> losses;
  for (const auto& row : rows) {
    REQUIRE(row.at("status") == "ok");
    losses.insert(row.at("train_loss"));
  }
  REQUIRE(losses.size() == 9);
}

TEST_CASE("The rank and the damping reach their methods, and no other", "[app]") {
  ComparePlace place;
  const std::string flags =
      "--data tiny --widths 4 --populations 3 --lrs 0.1 --methods fg,fg-lowrank,sofo";
  const auto usual = place.results(flags);
  const auto changed = place.results(flags + " --rank 2 --damping 1");
  REQUIRE(changed.at(0) == usual.at(0));
  REQUIRE(changed.at(1) != usual.at(1));
  REQUIRE(changed.at(2) != usual.at(2));
}

TEST_CASE("Diagnoses agree with theory, and change no result", "[app]") {
  ComparePlace place;
  const std::string flags =
      "--data tiny --methods bp,fg,fg-activation,fg-transpose --widths 12 --populations 3 --lrs "
      "0.05 --epochs 2";
  const auto plain = place.results(flags);
  REQUIRE(place.results(flags + " --diagnose --diagnose-samples 4000") == plain);
  const auto rows = read_rows(place.out / "diagnosis.csv");
  REQUIRE(rows.size() == 6);
  for (const auto& row : rows) {
    CAPTURE(row.at("method"), row.at("step"));
    // The errors come from ten groups, so 5 of them is Student's t at a chance of 0.0007.
    const bool has_bias = number_at(row, "squared_bias") > 5 * number_at(row, "squared_bias_error");
    REQUIRE(has_bias == (row.at("method") == "fg-transpose"));
    REQUIRE_THAT(number_at(row, "variance"), WithinAbs(number_at(row, "predicted_variance"),
                                                       5 * number_at(row, "variance_error")));
  }
  // (D + 1) / S, with 99 weights.
  REQUIRE_THAT(number_at(rows.at(0), "predicted_variance"), WithinRel(100 / 3.0, 1e-5));
  REQUIRE_THAT(read_file(place.out / "diagnosis.gp"), ContainsSubstring("predicted variance"));
}

TEST_CASE("A run whose gradient overflows is still a result when it is diagnosed", "[app]") {
  ComparePlace place;
  const auto rows = place.results(
      "--data tiny --methods fg --widths 30 --depth 9 --populations 1 --lrs 1e6 --diagnose");
  REQUIRE(rows.at(0).at("status") == "diverged");
  REQUIRE(rows.at(0).at("steps") == "2");
  REQUIRE(read_rows(place.out / "diagnosis.csv").size() == 1);
}

TEST_CASE("Simulated FG learns as FG does, and is marked", "[app][mnist]") {
  ComparePlace place;
  const auto rows =
      place.results("--backend simulated --widths 20 --populations 10,1000000 --lrs 0.01");
  REQUIRE(rows.size() == 3);
  REQUIRE(rows[0].at("backend") == "torch");
  REQUIRE(rows[1].at("backend") == "simulated");
  REQUIRE(rows[1].at("true_gradient") == "yes");
  // The reference and the tolerance of real FG. A large population follows backprop.
  REQUIRE_THAT(number_at(rows[1], "test_accuracy"), WithinAbs(0.866, 0.025));
  REQUIRE_THAT(number_at(rows[2], "train_loss"), WithinRel(number_at(rows[0], "train_loss"), 0.01));
  for (const auto* name : {"figure2.gp", "curves.gp"}) {
    REQUIRE_THAT(read_file(place.out / name), ContainsSubstring("FG (simulated), S = 10"));
  }
}

}  // namespace fwdgrad::testing
