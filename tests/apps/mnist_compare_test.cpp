#include <algorithm>

#include "apps/mnist_compare_place.h"
#include "apps/support/report/plot.h"
#include "apps/support/training/method.h"

namespace fwdgrad::testing {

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
    if (apps::can_plot()) {
      REQUIRE(read_file(place.out / (name + ".png")).starts_with("\x89PNG"));
      REQUIRE_THAT(read_file(place.out / (name + ".svg")), ContainsSubstring("FG, S = 10"));
    }
  }
}

TEST_CASE("settings.toml gives the same results again", "[app]") {
  ComparePlace place;
  const std::string data = "=it's \"odd\" #1, `é` @数据 [\\n]\t\x1b\xff\n\\";
  write_tiny_dataset(place.folder / data);
  const auto first = place.results(
      "--methods es,bp --guess-beta 0.25 --widths 4,3 --populations 2 --lrs 0.0123456789,1e-3 "
      "--repeats 2 --epochs 4 "
      "--batch-size 2 --max-steps 11 --sigma 0.02 --optimizer momentum --beta 0.3 --distribution "
      "sphere --seed 18446744073709551615 --backend torch --threads 1 --model cnn --depth 2 "
      "--schedule cosine --save-models --rank 3 --damping 0.5 --diagnose --diagnose-samples 11",
      {"--data", data});
  REQUIRE(first.size() == 16);
  REQUIRE(first.at(0).at("steps") == "11");
  const auto settings = read_file(place.out / "settings.toml");
  REQUIRE(place.results("--config out1/settings.toml") == first);
  REQUIRE(read_file(place.out / "settings.toml") == settings);
}

TEST_CASE("Flags win over the settings file, which wins over the preset", "[app]") {
  ComparePlace place;
  write_file(place.folder / "windows.toml", "\xEF\xBB\xBFwidths = [3, 1_0]\r\n\r\nrepeats = 2\r\n");
  const auto rows =
      place.results("--preset paper --config windows.toml --repeats 1 --methods bp --data tiny");
  REQUIRE(rows.size() == 6);
  REQUIRE(rows.at(1).at("lr") == "0.05");
  REQUIRE(rows.back().at("width") == "10");

  write_file(place.folder / "mac.toml", "# A note\rwidths = [3, 10]\rrepeats = 2\r");
  REQUIRE(place.results("--preset paper --config mac.toml --repeats 1 --methods bp --data tiny") ==
          rows);
}

TEST_CASE("A run depends on its own settings, and not on the rest of the grid", "[app]") {
  ComparePlace place;
  const std::string flags = "--data tiny --methods fg --populations 3 --lrs 0.1 --widths ";
  const auto alone = place.results(flags + "4").at(0);
  REQUIRE(place.results(flags + "2,4").at(1) == alone);
  for (const auto* change : {" --seed 1", " --optimizer adam", " --distribution rademacher",
                             " --depth 2", " --model cnn", " --schedule cosine"}) {
    REQUIRE(place.results(flags + "4" + change).at(0).at("train_loss") != alone.at("train_loss"));
  }
}

TEST_CASE("Every method is listed, with its bias and any oracle", "[app]") {
  auto lines = split(ComparePlace().output("--list-methods"), '\n');
  REQUIRE(lines.size() == 2 + names(apps::Method{}).size());
  for (auto& line : lines) {
    std::erase(line, ' ');
  }
  REQUIRE(lines.at(3).starts_with("fgyesno"));
  REQUIRE(lines.at(12).starts_with("bfgnoyes"));
  const Words forward_only{"fg-activationyesno",
                           "es-activationyes,assigma->0no",
                           "fg-rangeyesno",
                           "fg-transposenono",
                           "fg-projectedyesno",
                           "fg-lowrankyesno",
                           "es-lowrankyes,assigma->0no",
                           "es-guidednono",
                           "fg+learnedyesno",
                           "bfg-learnednono",
                           "sofonono",
                           "fg-range+learnedyesno"};
  for (size_t i = 0; i < forward_only.size(); ++i) {
    CAPTURE(lines.at(13 + i));
    REQUIRE(lines.at(13 + i).starts_with(forward_only[i]));
  }
}

TEST_CASE("Tuning finds each method a rate past those it was given", "[app][mnist]") {
  ComparePlace place;
  const auto rows = place.results(
      "--tune --methods bp,fg --widths 10 --populations 10 --lrs 0.1 --max-steps 60 --repeats 2");
  REQUIRE(rows.size() == 4);
  REQUIRE(std::stod(rows[0].at("lr")) > 0.1);
  REQUIRE(std::stod(rows[1].at("lr")) < std::stod(rows[0].at("lr")));
  const auto trials = read_rows(place.out / "trials.csv");
  for (const auto& row : rows) {
    const auto score = [&](const Row& trial) {
      const bool counts = trial.at("method") == row.at("method") && trial.at("status") == "ok";
      return counts ? std::stod(trial.at("validation_accuracy")) : 0;
    };
    REQUIRE(std::ranges::max(trials, {}, score).at("lr") == row.at("lr"));
  }
  const auto last = read_rows(place.out / "accuracy.csv").back();
  REQUIRE(last.at("test_accuracy") == rows.back().at("test_accuracy"));
  REQUIRE(last.at("forward_passes") == "660");
  REQUIRE(fs::exists(place.out / "accuracy.gp"));
  REQUIRE(fs::exists(place.out / "trials.gp"));
}

TEST_CASE("Tuning never sees the test set, and its runs are ordinary runs", "[app]") {
  ComparePlace place;
  const std::string flags = "--data tiny --methods fg --widths 3 --populations 4 --batch-size 2";
  const auto tuned = place.results(flags + " --tune").at(0);
  const auto trials = timeless_rows(place.out / "trials.csv");
  REQUIRE(place.results(flags + " --lrs " + tuned.at("lr")).at(0) == tuned);

  write_file(place.folder / "tiny/t10k-images-idx3-ubyte", idx_bytes({2, 2, 2}, " ~ ~~ ~ "));
  write_file(place.folder / "tiny/t10k-labels-idx1-ubyte", idx_bytes({2}, std::string{1, 1}));
  place.results(flags + " --tune");
  REQUIRE(timeless_rows(place.out / "trials.csv") == trials);

  REQUIRE_THAT(place.output(flags + " --tune --lrs 1e-30"), ContainsSubstring("still at the edge"));
}

TEST_CASE("A run's peak memory is its own", "[app]") {
  ComparePlace place;
  place.results("--data tiny --methods bp --lrs 1e-4 --depth 2 --widths 2000,2 --max-steps 2");
  const auto costs = read_rows(place.out / "costs.csv");
  if (!std::ofstream("/proc/self/clear_refs")) {
    SKIP("this system cannot reset the high-water mark");
  }
  // The first has 15.3 MiB of weights, and as much again of gradients.
  const double large = std::stod(costs.at(0).at("peak_mib"));
  REQUIRE(large > 29);
  REQUIRE(std::stod(costs.at(1).at("peak_mib")) < large / 4);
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
  place.require_refused("--data tiny --model resnet", "is not mlp, cnn or a file");
  place.require_refused("--data tiny --model tiny/t10k-labels-idx1-ubyte", "is not TorchScript");
  place.require_refused("--data tiny --model cnn --backend fused", "only the mlp");
  place.require_refused("--data tiny --widths 100000 --depth 3", "but the limit is");
  place.require_refused("--data tiny --model cnn --methods fg-range", "it is for the mlp only");
  place.require_refused("--data tiny --backend torch --methods fg-transpose", "Use --backend auto");
  place.require_refused("--data tiny --methods fg-lowrank --distribution sphere",
                        "takes gaussian or");
  place.require_refused(
      "--data tiny --methods fg-range --widths 2 --populations 2,9 --distribution orthogonal",
      "fg-range cannot train");
  place.require_refused("--data tiny --methods es --backend simulated", "but not of es");
  place.require_refused("--data tiny --backend simulated --distribution sphere",
                        "only for --distribution gaussian");
  place.require_refused("--methods fg+learned --guess-beta 2", "at most 1 for fg+learned");
  place.require_refused("--methods bp --diagnose", "needs a method to compare");
  place.require_refused("--resume", "requires --out");
  place.require_refused("--device tpu", "cuda:N");
  place.require_refused("--device cuda:300", "no device cuda:300");
  place.require_refused("--data nowhere", "no data folder");
  fs::create_directory(place.folder / "two");
  for (const auto* name : {"a_train.csv", "a_test.csv", "b_train.csv", "b_test.csv"}) {
    write_file(place.folder / "two" / name, "0,1,2\n");
  }
  place.require_refused("--data two", R"(one of "two/a_train.csv", "two/b_train.csv")");
  place.require_refused("--data tiny --widths 1 --distribution orthogonal", "11 weights");
  place.require_refused("--data tiny --out tiny/train-labels-idx1-ubyte/out", "cannot create");
  place.require_refused("--config nowhere.toml", "nowhere.toml");
  write_file(place.folder / "typo.toml", "widht = 3\n");
  place.require_refused("--config typo.toml", R"("widht" is not a setting)");
  write_file(place.folder / "twice.toml", "seed = 1\nseed = 2\n");
  place.require_refused("--config twice.toml", "--config: line 2");
  write_file(place.folder / "blank.toml", "tune = ''\n");
  place.require_refused("--config blank.toml", R"("tune" is empty)");
  write_file(place.folder / "empty.toml", "");
  place.require_refused("--config empty.toml", "no settings");
  write_file(place.folder / "newer.toml", "a-new-key = 1\nformat-version = 2\n");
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
