// Files that earlier releases saved must go on loading. Each hidden test writes a set to the
// working folder. Run the tests from a release whose formats have changed, and keep the older sets.
#include <filesystem>

#include "support/guesses.h"

namespace fwdgrad::testing {
namespace {

const std::filesystem::path kReleasedState = FWDGRAD_TESTS "/released/0.1.0/state";
const std::filesystem::path kReleasedSearches = FWDGRAD_TESTS "/released/0.2.0/state";

/// An estimator that feeds an optimiser.
struct StoredRun {
  at::Tensor x = torch::linspace(0.5, 1, 5, at::kDouble);
  Estimator estimator;
  std::unique_ptr<torch::optim::Optimizer> optimizer;

  /// `name` is an optimiser, a guess or "guide".
  StoredRun(const std::string& name, uint64_t seed)
      : estimator(
            {x},
            {.seed = seed,
             .guess = std::ranges::count(kGuesses, name) > 0 ? guess_named(name, 0.1) : nullptr,
             .guide = name == "guide" ? std::optional(Guide{.history = 2}) : std::nullopt}) {
    const std::vector weights{x};
    if (name == "Momentum") {
      optimizer = std::make_unique<optim::Momentum>(weights, 0.01);
    } else if (name == "Adam") {
      optimizer = std::make_unique<optim::Adam>(weights, 0.01);
    } else if (name == "BFG") {
      optimizer = std::make_unique<optim::BFG>(
          weights, 0.01, EstimatorOptions{.seed = seed, .guess = guess_named("bias", 0.1)});
    } else if (name == "LeanES") {
      optimizer = std::make_unique<optim::LeanES>(
          weights, 0.01, EstimatorOptions{.probe = Antithetic{.sigma = 0.1}, .seed = seed});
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
  names.insert(names.end(), {"guide", "Momentum", "Adam", "BFG", "LeanES"});
  return names;
}

const std::vector<std::string> kStoredTuners = {"GLDSearch", "GLDFast", "JointDescent",
                                                "AcceleratedJointDescent", "LookAheadTuner"};

/// One of the five classes that tune a hyperparameter, on a small regression.
class StoredTuner {
 public:
  StoredTuner(const std::string& name, uint64_t seed)
      : estimator_(*net_, {.population = 2, .seed = seed}) {
    net_->to(at::kDouble);
    if (name == "LookAheadTuner") {
      tuner_.emplace(
          *net_, adam_, tuned_,
          optim::LookAheadOptions{
              .coarse_rounds = 1, .fine_rounds = 1, .back_off = 0.5, .bias = 0.15, .seed = seed},
          estimator_);
    } else if (name == "GLDSearch") {
      method_ = std::make_unique<optim::GLDSearch>(tuned_, optim::GLDSearchOptions{.seed = seed});
    } else if (name == "GLDFast") {
      method_ = std::make_unique<optim::GLDFast>(
          tuned_, optim::GLDFastOptions{.condition_number = 4, .seed = seed});
    } else if (name == "JointDescent") {
      method_ = std::make_unique<optim::JointDescent>(
          adam_, tuned_, optim::JointDescentOptions{.seed = seed}, estimator_);
    } else {
      method_ = std::make_unique<optim::AcceleratedJointDescent>(
          net_->parameters(), tuned_,
          optim::AcceleratedJointDescentOptions{
              .strong_convexity = 1, .smoothness = 4, .smoothing = 0.1, .seed = seed},
          estimator_);
    }
  }

  void take_six_steps() {
    const auto loss = [this] {
      const auto inputs = torch::linspace(-1, 2, 8, at::kDouble).view({4, 2});
      return (net_->forward(inputs) - tuned_["target"]).square().mean();
    };
    const auto batch = [&](uint64_t /*seed*/) { return Objective(loss); };
    for (int step = 0; step < 6; ++step) {
      if (tuner_) {
        tuner_->step(batch, batch);
      } else {
        method_->step(loss);
      }
    }
  }

  void save(const std::string& path) const {
    tuner_ ? torch::save(*tuner_, path) : torch::save(*method_, path);
  }

  /// The weights are not in the file, so they come from `other`.
  void load(const std::string& path, const StoredTuner& other) {
    tuner_ ? torch::load(*tuner_, path) : torch::load(*method_, path);
    for (size_t i = 0; i < net_->parameters().size(); ++i) {
      net_->parameters()[i].detach().copy_(other.net_->parameters()[i].detach());
    }
  }

  [[nodiscard]] at::Tensor position() const {
    return flat_copy({flat_copy(net_->parameters()), torch::tensor(tuned_["target"], at::kDouble)});
  }

 private:
  Mlp net_{{.sizes = {2, 1}}};
  Hyperparameters tuned_{{.name = "target", .value = 3, .low = -5, .high = 5}};
  optim::Adam adam_{net_->parameters(), 0.01};
  Estimator estimator_;
  std::unique_ptr<torch::optim::Optimizer> method_;
  std::optional<optim::LookAheadTuner> tuner_;
};

/// Takes some steps with a guess of each example's gradient, and returns the last estimate.
Estimate teach(const std::shared_ptr<Guess>& guess, int steps) {
  Mlp mlp({.sizes = {3, 4, 2}});
  mlp->to(at::kDouble);
  const auto objective = mlp->cross_entropy(torch::arange(6, at::kDouble).sin().view({2, 3}),
                                            torch::tensor({0, 1}, at::kLong));
  Estimator estimator(*mlp, {.guess = guess, .perturb = Perturb::kActivations});
  for (int step = 1; step < steps; ++step) {
    estimator.estimate(objective);
  }
  return estimator.estimate(objective);
}

const std::map<std::string, UnrollVariant> kStoredVariants = {
    {"PersistentES_noise_reuse", UnrollVariant::kNoiseReuse},
    {"PersistentES_persistent", UnrollVariant::kPersistent},
    {"PersistentES_truncated", UnrollVariant::kTruncated}};

/// The classes that release 0.2 added, and the estimators that it saves in format 2.
std::vector<std::string> stored_searches() {
  std::vector<std::string> names = {"set_sigma", "guide",     "ScaledNoise",
                                    "SNESNoise", "PGPENoise", "SNES"};
  for (const auto& [name, variant] : kStoredVariants) {
    names.push_back(name);
  }
  return names;
}

/// ES on five weights, by an `Estimator`, `SNES` or `PersistentES`.
class StoredSearch {
 public:
  /// `name` is one of `stored_searches`.
  StoredSearch(std::string name, uint64_t seed) : name_(std::move(name)) {
    EstimatorOptions options{.population = 4, .probe = Antithetic{.sigma = 0.1}, .seed = seed};
    if (name_ == "guide") {
      options.guide = Guide{.history = 2};
    } else if (name_ == "ScaledNoise") {
      options.noise = scaled_noise_;
    } else if (name_ == "SNESNoise") {
      options.noise = std::make_shared<SNESNoise>();
    } else if (name_ == "PGPENoise") {
      options.noise = std::make_shared<PGPENoise>();
    }

    if (name_ == "SNES") {
      snes_ = std::make_unique<optim::SNES>(std::vector{x_},
                                            optim::SNESOptions{.sigma = 0.3, .seed = seed});
    } else if (kStoredVariants.contains(name_)) {
      unrolled_ = std::make_unique<PersistentES>(
          Estimator({x_}, options),
          UnrollOptions{.windows = 4,
                        .start = [] { return UnrollState{torch::ones(5, at::kDouble)}; },
                        .variant = kStoredVariants.at(name_)});
    } else {
      estimator_ = std::make_unique<Estimator>(std::vector{x_}, options);
    }
  }

  /// Sets what a program may set between steps. A loaded run gets these values only from the file.
  void change_settings() {
    if (unrolled_) {
      unrolled_->set_sigma(0.05);
    } else if (name_ == "set_sigma") {
      estimator_->set_sigma(0.3);
    } else if (name_ == "ScaledNoise") {
      scaled_noise_->set_scales(std::vector{torch::linspace(0.5, 2, 5, at::kDouble)});
    }
  }

  void take_steps(int count) {
    const auto loss = [this] { return x_.pow(4).sum(); };
    const auto window = [this](const UnrollState& state) {
      const auto next = (state.front().roll(1) * x_ + 0.3).tanh();
      return UnrollResult{.state = {next}, .loss = next.square().sum()};
    };
    optim::SGD sgd({x_}, 0.01);
    for (int step = 0; step < count; ++step) {
      if (snes_) {
        snes_->step(loss);
      } else {
        sgd.zero_grad();
        unrolled_ ? unrolled_->backward(window) : estimator_->backward(loss);
        sgd.step();
      }
    }
  }

  void save(const std::string& path) const {
    with_saved_object([&](const auto& object) { torch::save(object, path); });
  }

  /// The file does not hold the weights, which are the first values of `values()`.
  void load(const std::string& path, const at::Tensor& saved_values) {
    with_saved_object([&](auto& object) { torch::load(object, path); });
    x_.detach().copy_(saved_values.slice(0, 0, x_.numel()));
  }

  /// Returns the weights, followed for `SNES` by the sigmas, the best candidate and its loss.
  [[nodiscard]] at::Tensor values() const {
    if (!snes_) {
      return flat_copy({x_}).clone();
    }
    return flat_copy({x_, snes_->sigma().at(0), snes_->best().at(0),
                      torch::tensor(snes_->best_loss(), at::kDouble)});
  }

 private:
  void with_saved_object(const auto& function) const {
    if (snes_) {
      function(*snes_);
    } else if (unrolled_) {
      function(*unrolled_);
    } else {
      function(*estimator_);
    }
  }

  std::string name_;
  at::Tensor x_ = torch::linspace(0.5, 1, 5, at::kDouble);
  std::shared_ptr<ScaledNoise> scaled_noise_ = std::make_shared<ScaledNoise>();
  std::unique_ptr<Estimator> estimator_;
  std::unique_ptr<optim::SNES> snes_;
  std::unique_ptr<PersistentES> unrolled_;
};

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
  for (const auto& name : kStoredTuners) {
    StoredTuner run(name, 1);
    run.take_six_steps();
    run.save(name + ".pt");
  }
  const auto guess = std::make_shared<LearnedSyntheticGuess>();
  teach(guess, 3);
  torch::save(*guess, "learned synthetic.pt");
}

TEST_CASE("Write the stored searches", "[.]") {
  torch::serialize::OutputArchive values;
  for (const auto& name : stored_searches()) {
    StoredSearch search(name, 1);
    search.take_steps(2);
    search.change_settings();
    search.take_steps(1);
    search.save(name + ".pt");
    const auto when_saved = search.values();
    search.take_steps(6);
    values.write(name, torch::stack({when_saved, search.values()}), /*is_buffer=*/true);
  }
  values.save_to("values.pt");
}

TEST_CASE("A search that release 0.2 saved goes on as it did there", "[released][resume]") {
  const auto names = stored_searches();
  const auto name = GENERATE_COPY(from_range(names));
  CAPTURE(name);
  torch::serialize::InputArchive archive;
  archive.load_from(kReleasedSearches / "values.pt");
  at::Tensor released;  // The values when the file was saved, and six steps later.
  archive.read(name, released, /*is_buffer=*/true);

  StoredSearch loaded(name, 2);
  loaded.load(kReleasedSearches / (name + ".pt"), released[0]);
  REQUIRE(relative_gap(loaded.values(), released[0]) < 1e-14);
  loaded.take_steps(6);
  REQUIRE(relative_gap(loaded.values() - released[0], released[1] - released[0]) < 1e-10);
}

TEST_CASE("State that an earlier release saved goes on as today's does", "[released][resume]") {
  const auto names = stored_runs();
  const auto name = GENERATE_COPY(from_range(names));
  CAPTURE(name);
  StoredRun today(name, 1);
  today.take_three_steps();

  StoredRun loaded(name, 2);
  loaded.x.copy_(today.x);
  torch::serialize::InputArchive archive;
  torch::serialize::InputArchive estimator;
  archive.load_from(kReleasedState / (name + ".pt"));
  archive.read("estimator", estimator);
  loaded.estimator.load(estimator);
  loaded.optimizer->load(archive);

  today.take_three_steps();
  loaded.take_three_steps();
  REQUIRE(relative_gap(loaded.x, today.x) < 1e-12);
}

TEST_CASE("A tuner that an earlier release saved goes on as today's does", "[released][resume]") {
  const auto name = GENERATE(from_range(kStoredTuners));
  CAPTURE(name);
  StoredTuner today(name, 1);
  today.take_six_steps();
  StoredTuner loaded(name, 2);
  loaded.load(kReleasedState / (name + ".pt"), today);

  const auto halfway = today.position();
  // GLDFast comes so near the minimum early on that it next moves at iteration 44.
  for (int round = 0; round < 8; ++round) {
    today.take_six_steps();
    loaded.take_six_steps();
  }
  REQUIRE_FALSE(today.position().equal(halfway));
  REQUIRE(relative_gap(loaded.position(), today.position()) < 1e-10);
}

TEST_CASE("A guess that an earlier release saved alone predicts as today's does", "[released]") {
  const auto loaded = std::make_shared<LearnedSyntheticGuess>();
  torch::load(*loaded, (kReleasedState / "learned synthetic.pt").string());
  const auto today = std::make_shared<LearnedSyntheticGuess>();
  teach(today, 3);
  REQUIRE(relative_gap(teach(loaded, 1).guess, teach(today, 1).guess) < 1e-12);
}

}  // namespace fwdgrad::testing
