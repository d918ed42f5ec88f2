// Ten steps here and ten in a new process are twenty steps here, bit for bit.
#include <map>

#include "apps/support/report/process.h"
#include "support/files.h"
#include "support/guesses.h"

namespace fwdgrad::testing {
namespace {

/// A model with all that trains it.
struct Resumable {
  Classifier problem{{6, 5, 3}, 8, Activation::kRelu, at::kFloat};
  /// Null if the optimiser has its own.
  std::unique_ptr<Estimator> estimator;
  std::unique_ptr<torch::optim::Optimizer> optimizer;

  void take_ten_steps() const {
    for (int step = 0; step < 10; ++step) {
      if (estimator) {
        optimizer->zero_grad();
        estimator->backward(problem.objective());
        optimizer->step();
      } else {
        optimizer->step(problem.objective());
      }
    }
  }

  /// Calls `action` on each part that has state, with the name of its file.
  void for_each_part(const fs::path& stem, const auto& action) {
    action(problem.mlp, stem.string() + " weights.pt");
    action(*optimizer, stem.string() + " optimizer.pt");
    if (estimator) {
      action(*estimator, stem.string() + " estimator.pt");
    }
  }
};

std::map<std::string, EstimatorOptions> estimators_with_state(uint64_t seed) {
  std::map<std::string, EstimatorOptions> all{
      {"FG", {}},
      {"ES", {.probe = Antithetic{}}},
      {"guided ES", {.probe = Antithetic{}, .guide = Guide{.history = 3}}},
      {"learned synthetic",
       {.guess = std::make_shared<LearnedSyntheticGuess>(), .perturb = Perturb::kActivations}}};
  for (const auto& name : kGuesses) {
    all[name] = {.guess = guess_named(name, 0.001)};
  }
  for (auto& [name, options] : all) {
    options.population = 4;
    options.seed = seed;
  }
  return all;
}

/// Every optimiser with every estimator that it takes.
std::map<std::string, Resumable> all_resumables(uint64_t seed) {
  std::map<std::string, Resumable> all;
  const auto add = [&]<typename Optimizer>(const std::string& prefix) {
    for (const auto& [name, options] : estimators_with_state(seed)) {
      auto& run = all[prefix + name];
      run.estimator = std::make_unique<Estimator>(*run.problem.mlp, options);
      run.optimizer = std::make_unique<Optimizer>(run.problem.mlp->parameters(), 0.01);
    }
  };
  add.operator()<optim::SGD>("SGD, ");
  add.operator()<optim::Momentum>("Momentum, ");
  add.operator()<optim::Adam>("Adam, ");
  add.operator()<torch::optim::AdamW>("LibTorch's AdamW, ");
  for (const auto& [name, options] : estimators_with_state(seed)) {
    if (options.guess) {
      auto& run = all["BFG, " + name];
      run.optimizer = std::make_unique<optim::BFG>(*run.problem.mlp, 0.01, options);
    }
  }
  auto& lean = all["LeanES"];
  lean.optimizer = std::make_unique<optim::LeanES>(*lean.problem.mlp, 0.01,
                                                   EstimatorOptions{.population = 2, .seed = seed});
  return all;
}

}  // namespace

TEST_CASE("The new process of the resume test", "[.]") {
  // Another seed, since the files must bring theirs.
  for (auto& [name, run] : all_resumables(2)) {
    run.for_each_part(name, [](auto& part, const auto& file) { torch::load(part, file); });
    torch::manual_seed(99);
    run.take_ten_steps();
    torch::save(flat_copy(run.problem.mlp->parameters()), name + " end.pt");
  }
}

TEST_CASE("Every optimiser and guess resumes bit for bit in a new process", "[optim][resume]") {
  const TemporaryFolder folder;
  auto runs = all_resumables(1);
  for (auto& [name, run] : runs) {
    run.take_ten_steps();
    run.for_each_part(folder / name, [](auto& part, const auto& file) { torch::save(part, file); });
  }
  const auto result = apps::run_process(
      {fs::read_symlink("/proc/self/exe"), "The new process of the resume test"}, folder.path());
  CAPTURE(result.output);
  REQUIRE(result.succeeded);

  for (const auto& [name, run] : runs) {
    CAPTURE(name);
    run.take_ten_steps();
    at::Tensor resumed;
    torch::load(resumed, folder / (name + " end.pt"));
    REQUIRE(resumed.equal(flat_copy(run.problem.mlp->parameters())));
  }
}

}  // namespace fwdgrad::testing
