#include "fwdgrad/report/plot.h"
#include "support/workplace.h"

namespace fwdgrad::testing {
namespace {

/// A folder to run mnist_compare in. It holds a tiny data set in `tiny`.
class ComparePlace : public Workplace {
 public:
  ComparePlace() : Workplace("mnist_compare") { write_tiny_dataset(folder / "tiny"); }

  /// Runs into a new output folder, and returns the rows of results.csv without their timings.
  std::vector<Row> results(const std::string& flags, Words more = {}) {
    out = folder / ("out" + std::to_string(++runs_));
    more.insert(more.end(), {"--out", out});
    output(flags, more);
    auto rows = read_rows(out / "results.csv");
    for (auto& row : rows) {
      REQUIRE(row.erase("train_seconds") == 1);
    }
    return rows;
  }

  /// The latest output folder.
  fs::path out;

 private:
  int runs_ = 0;
};

}  // namespace

TEST_CASE("FG and ES learn MNIST on both backends", "[app][mnist]") {
  const std::string backend = GENERATE("fused", "torch");
  const auto rows =
      ComparePlace().results("--widths 20 --populations 10 --lrs 0.01 --backend " + backend);
  REQUIRE(rows.size() == 3);
  for (const auto& row : rows) {
    CAPTURE(backend, row.at("method"));
    const bool backprop = row.at("method") == "bp";
    REQUIRE(row.at("backend") == (backprop ? "torch" : backend));
    REQUIRE(row.at("status") == "ok");
    REQUIRE(row.at("steps") == "1800");
    // Reference means of three seeds. One run's standard deviation is about 0.007 for FG and ES.
    REQUIRE_THAT(std::stod(row.at("test_accuracy")),
                 backprop ? WithinAbs(0.889, 0.01) : WithinAbs(0.866, 0.025));
  }
}

TEST_CASE("Every method with a guess learns MNIST, and any oracle is marked", "[app][mnist]") {
  const auto rows = ComparePlace().results(
      "--methods fg+bootstrap,fg+diag,fg+bias,fg+sg,sg,bfg --widths 20 --populations 10 --lrs 0.01 "
      "--max-steps 400");
  REQUIRE(rows.size() == 6);
  for (size_t i = 0; i < rows.size(); ++i) {
    CAPTURE(rows[i].at("method"));
    REQUIRE(rows[i].at("true_gradient") == (i < 3 ? "no" : "yes"));
    REQUIRE(rows[i].at("population") == (i < 4 ? "10" : "0"));
    REQUIRE(std::stod(rows[i].at("test_accuracy")) > 0.5);  // Chance is 0.1.
  }
}

TEST_CASE("Divergence is a result, and is drawn", "[app][mnist]") {
  ComparePlace place;
  const auto row = place.results("--methods fg --widths 500 --populations 10 --lrs 0.1").at(0);
  REQUIRE(row.at("status") == "diverged");
  REQUIRE(std::stoi(row.at("steps")) < 1800);
  REQUIRE(row.at("test_accuracy").empty());
  for (const std::string name : {"figure2", "curves"}) {
    REQUIRE(fs::exists(place.out / (name + ".gp")));
    if (detail::can_plot()) {
      REQUIRE(read_file(place.out / (name + ".png")).starts_with("\x89PNG"));
      REQUIRE_THAT(read_file(place.out / (name + ".svg")), ContainsSubstring("FG, S = 10"));
    }
  }
}

TEST_CASE("settings.toml gives the same results again", "[app]") {
  ComparePlace place;
  const std::string data = "it's \"odd\" #1, `é` [\\n]";
  write_tiny_dataset(place.folder / data);
  const auto first = place.results(
      "--methods es,bp --guess-beta 0.25 --widths 4,3 --populations 2 --lrs 0.0123456789,1e-3 "
      "--repeats 2 --epochs 4 "
      "--batch-size 2 --max-steps 11 --sigma 0.02 --optimizer momentum --beta 0.3 --distribution "
      "sphere --seed 18446744073709551615 --backend torch --threads 1",
      {"--data", data});
  REQUIRE(first.size() == 16);
  REQUIRE(first.at(0).at("steps") == "11");
  const auto settings = read_file(place.out / "settings.toml");
  REQUIRE(place.results("--config out1/settings.toml") == first);
  REQUIRE(read_file(place.out / "settings.toml") == settings);
}

TEST_CASE("Flags win over the settings file, which wins over the preset", "[app]") {
  ComparePlace place;
  write_file(place.folder / "windows.toml", "\xEF\xBB\xBFwidths = [3, 010]\r\n\r\nrepeats = 2\r\n");
  const auto rows =
      place.results("--preset paper --config windows.toml --repeats 1 --methods bp --data tiny");
  REQUIRE(rows.size() == 6);
  REQUIRE(rows.at(1).at("lr") == "0.05");
  REQUIRE(rows.back().at("width") == "10");
}

TEST_CASE("A run depends on its own settings, and not on the rest of the grid", "[app]") {
  ComparePlace place;
  const std::string flags = "--data tiny --methods fg --populations 3 --lrs 0.1 --widths ";
  const auto alone = place.results(flags + "4").at(0);
  REQUIRE(place.results(flags + "2,4").at(1) == alone);
  for (const auto* change : {" --seed 1", " --optimizer adam", " --distribution rademacher"}) {
    REQUIRE(place.results(flags + "4" + change).at(0).at("train_loss") != alone.at("train_loss"));
  }
}

TEST_CASE("Bad input gives one line, before anything is written", "[app]") {
  const ComparePlace place;
  place.require_refused("--colour red", "--colour");
  place.require_refused("--methods fg,sgd", "one of bp, fg, es");
  place.require_refused("--widths 20,0", "from 1 to");
  place.require_refused("--widths 20,20", "each once");
  place.require_refused("--lrs nan", "above 0");
  place.require_refused("--seed -1", "whole number");
  place.require_refused("--repeats 100000", "limit");
  place.require_refused("--methods sg --guess-beta 2", "at most 1 for sg");
  place.require_refused("--methods fg+dense", "at most 16384");
  place.require_refused("--device tpu", "cuda:N");
  place.require_refused("--device cuda:300", "no device cuda:300");
  place.require_refused("--data nowhere", "no data folder");
  place.require_refused("--data tiny --widths 1 --distribution orthogonal", "11 weights");
  place.require_refused("--data tiny --out tiny/train-labels-idx1-ubyte/out", "cannot create");
  place.require_refused("--config nowhere.toml", "nowhere.toml");
  write_file(place.folder / "typo.toml", "widht = 3\n");
  place.require_refused("--config typo.toml", "widht");
  write_file(place.folder / "empty.toml", "");
  place.require_refused("--config empty.toml", "no settings");
  write_file(place.folder / "newer.toml", "format-version = 2\n");
  place.require_refused("--config newer.toml", "up to format 1");
}

TEST_CASE("Earlier results are never overwritten", "[app]") {
  ComparePlace place;
  const std::string flags = "--data tiny --methods bp --widths 2";
  place.results(flags);
  const auto before = read_file(place.out / "results.csv");
  place.require_refused(flags + " --out out1", "already holds results.csv");
  REQUIRE(read_file(place.out / "results.csv") == before);

  REQUIRE(place.run(flags).succeeded);
  REQUIRE(place.run(flags).succeeded);
  REQUIRE(std::distance(fs::directory_iterator(place.folder / "results"), {}) == 2);
}

}  // namespace fwdgrad::testing
