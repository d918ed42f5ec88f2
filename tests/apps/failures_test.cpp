// What the apps say, and what they leave, when a stream, a flag or the memory lets them down.
#include "apps/mnist_compare_place.h"

namespace fwdgrad::testing {
namespace {

/// Runs an app through a shell's `script`, in which "$@" stands for it.
apps::ProcessResult run_in_shell(const Workplace& place, const std::string& script,
                                 const std::string& flags) {
  auto words = place.command(flags);
  words.insert(words.begin(), {"sh", "-c", script, "sh"});
  return apps::run_process(words, place.folder.path());
}

}  // namespace

TEST_CASE("With standard error closed, no log line lands in a file", "[app]") {
  const Workplace place("joint_descent");
  write_tiny_dataset(place.folder / "tiny");
  const std::string flags = "mnist --data tiny --budget 800 --jd-only --out ";
  place.output(flags + "open");
  REQUIRE(run_in_shell(place, R"("$@" 2>&-)", flags + "closed").succeeded);
  for (const auto* name : {"results.csv", "curves.csv"}) {
    REQUIRE(read_file(place.folder / "closed" / name) == read_file(place.folder / "open" / name));
  }
}

TEST_CASE("Output that cannot be written is an error, which costs no file", "[app]") {
  const std::string script = GENERATE(R"("$@" > /dev/full)", R"("$@" >&-)");
  const auto require_noticed = [&](const Workplace& place, const std::string& flags) {
    const auto result = run_in_shell(place, script, flags);
    REQUIRE_FALSE(result.succeeded);
    REQUIRE_THAT(result.output, ContainsSubstring("error: cannot write to standard output"));
  };
  require_noticed(Workplace("convergence_rate"), "--dim 10 --json");
  require_noticed(Workplace("convergence_rate"), "--help");
  const ComparePlace place;
  require_noticed(place, "--data tiny --methods bp --widths 2 --lrs 0.1 --out out");
  REQUIRE(read_rows(place.folder / "out/results.csv").size() == 1);
  REQUIRE(fs::exists(place.folder / "out/curves.gp"));
}

TEST_CASE("A flag that cannot apply gets a warning, and one that can gets none", "[app]") {
  const ComparePlace place;
  const Words flags{"--populations 3",
                    "--distribution rademacher",
                    "--sigma 0.1",
                    "--guess-beta 0.5",
                    "--rank 3",
                    "--damping 1",
                    "--backend torch",
                    "--beta 0.5",
                    "--diagnose-samples 10"};
  std::string command = "--data tiny --widths 2 --lrs 0.1 --max-steps 1";
  for (const auto& flag : flags) {
    command += ' ' + flag;
  }
  const auto unused = place.output(command + " --methods bp --exchange sums --out unused");
  const auto from_file = place.output("--config unused/settings.toml --out from_file");
  for (const auto& flag : flags) {
    const auto warning = ContainsSubstring("warning: " + split(flag, ' ')[0] + " has no effect");
    REQUIRE_THAT(unused, warning);
    REQUIRE_THAT(from_file, warning);
  }
  REQUIRE_THAT(unused, ContainsSubstring("--exchange has no effect"));

  const auto warns = ContainsSubstring("no effect");
  REQUIRE_THAT(
      place.output(command +
                   " --methods es-lowrank,sofo,fg+bias --optimizer momentum --diagnose --out used"),
      !warns);
  place.output("--data tiny --methods bp --widths 2 --out plain");
  REQUIRE_THAT(place.output("--config plain/settings.toml --out again"), !warns);

  const Workplace rates("convergence_rate");
  REQUIRE_THAT(rates.output("--dim 5 --beta 0.5"), ContainsSubstring("--beta has no effect on fg"));
  REQUIRE_THAT(rates.output("--method bp --rho 0.5"), ContainsSubstring("--rho has no effect"));
  REQUIRE_THAT(rates.output("--method momentum --dim 5 --beta 0.1 --rho 0.9"), !warns);
}

TEST_CASE("A run that cannot fit is refused by name before the sweep starts", "[app]") {
  const ComparePlace place;
  // Each would take terabytes.
  place.require_refused(
      "--methods bp,fg --widths 20,10000 --populations 10,10000 --lrs 0.1 --depth 9 --distribution "
      "orthogonal",
      "not enough memory: FG, S = 10000, width 10000 needs");
  place.require_refused("--data tiny --methods sofo --populations 1000000",
                        "Lower --widths or --populations");
}

TEST_CASE("Training flushes denormal numbers to zero on every thread", "[app]") {
  ComparePlace place;
  // Biases start at 0, and the two rates would take them to different denormal numbers. There are
  // enough for LibTorch to share them out among its threads.
  place.results(
      "--data tiny --methods bp --widths 100000 --lrs 1.2e-38,1.3e-38 --max-steps 1 --threads 2 "
      "--save-models");
  const auto weights = [&](const std::string& rate) {
    return read_file(place.out / ("trained/bp_population0_width100000_lr" + rate + "_repeat0.pt"));
  };
  const bool same = weights("1.2e-38") == weights("1.3e-38");
  REQUIRE(same);
}

}  // namespace fwdgrad::testing
