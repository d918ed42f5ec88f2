// Files that earlier releases saved must go on loading. The hidden test writes a set: run it in a
// new folder of stored/ whenever the format's version changes, and keep the old sets.
#include <filesystem>

#include "support/guesses.h"

namespace fwdgrad::testing {
namespace {

struct StoredRun {
  at::Tensor x = torch::linspace(0.5, 1, 5, at::kDouble);
  Estimator estimator;
  std::unique_ptr<torch::optim::Optimizer> optimizer;

  /// `name` is an optimiser or a guess.
  StoredRun(const std::string& name, uint64_t seed)
      : estimator({x}, {.seed = seed,
                        .guess = std::ranges::count(kGuesses, name) > 0 ? guess_named(name, 0.1)
                                                                        : nullptr}) {
    const std::vector weights{x};
    if (name == "Momentum") {
      optimizer = std::make_unique<optim::Momentum>(weights, 0.01);
    } else if (name == "Adam") {
      optimizer = std::make_unique<optim::Adam>(weights, 0.01);
    } else if (name == "BFG") {
      optimizer = std::make_unique<optim::BFG>(
          weights, 0.01, EstimatorOptions{.seed = seed, .guess = guess_named("bias", 0.1)});
    } else {
      optimizer = std::make_unique<optim::SGD>(weights, optim::SGDOptions(0.01).momentum(0.5));
    }
  }

  void take_three_steps() {
    const auto loss = [&] { return x.pow(4).sum(); };
    for (int step = 0; step < 3; ++step) {
      optimizer->zero_grad();
      estimator.backward(loss);
      optimizer->step(loss);
    }
  }
};

std::vector<std::string> stored_runs() {
  auto names = kGuesses;
  names.insert(names.end(), {"Momentum", "Adam", "BFG"});
  return names;
}

}  // namespace

TEST_CASE("Write the stored files", "[.]") {
  for (const auto& name : stored_runs()) {
    StoredRun run(name, 1);
    run.take_three_steps();
    torch::serialize::OutputArchive archive;
    torch::serialize::OutputArchive estimator(archive.compilation_unit());
    run.estimator.save(estimator);
    run.optimizer->save(archive);
    archive.write("estimator", estimator);
    archive.save_to(name + ".pt");
  }
}

TEST_CASE("State that an earlier release saved goes on as today's does", "[optim][resume]") {
  const std::filesystem::path folder = GENERATE(FWDGRAD_TESTS "/optim/stored/1");
  const auto names = stored_runs();
  const auto name = GENERATE_COPY(from_range(names));
  CAPTURE(name);
  StoredRun today(name, 1);
  today.take_three_steps();

  StoredRun loaded(name, 2);
  loaded.x.copy_(today.x);
  torch::serialize::InputArchive archive;
  torch::serialize::InputArchive estimator;
  archive.load_from(folder / (name + ".pt"));
  archive.read("estimator", estimator);
  loaded.estimator.load(estimator);
  loaded.optimizer->load(archive);

  today.take_three_steps();
  loaded.take_three_steps();
  REQUIRE(relative_gap(loaded.x, today.x) < 1e-12);
}

}  // namespace fwdgrad::testing
