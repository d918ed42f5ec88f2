#include <cmath>
#include <set>

#include "joint/bowl.h"
#include "support/guesses.h"

namespace fwdgrad::testing {
namespace {

using optim::LookAheadMove;
using optim::LookAheadTuner;

/// No warm-up, and almost surely a round at every iteration.
constexpr optim::LookAheadOptions kOnlyRounds{.look_ahead_steps = 2,
                                              .coarse_rounds = 0,
                                              .fine_rounds = 0,
                                              .back_off = 0.5,
                                              .train_probability = 1e-9,
                                              .bias = 0.15};

/// Has all that a candidate could leave a trace in.
struct Rig {
  explicit Rig(bool forward_only) {
    torch::manual_seed(1);
    net = nn::Sequential(nn::Linear(4, 6), nn::BatchNorm1d(6), nn::Dropout(0.3), nn::Linear(6, 1));
    inputs = torch::randn({16, 4});
    adam = std::make_unique<torch::optim::Adam>(net->parameters(), 0.01);
    if (forward_only) {
      estimator = std::make_unique<Estimator>(
          *net, EstimatorOptions{.population = 2, .guess = guess_named("bias", 0.01)});
    }
  }

  [[nodiscard]] optim::GradientFeed feed() const {
    return estimator ? optim::GradientFeed(*estimator) : optim::GradientFeed();
  }
  [[nodiscard]] double rate() const { return adam->param_groups()[0].options().get_lr(); }
  at::Tensor loss() { return (net->forward(inputs) - inputs.sum(1, true)).square().mean(); }

  void train(int steps) {
    for (int i = 0; i < steps; ++i) {
      adam->zero_grad();
      std::ignore = feed().backward([this] { return loss(); });
      adam->step();
    }
  }

  /// Everything, as one vector.
  at::Tensor state() {
    std::vector<at::Tensor> all = net->buffers();
    all.push_back(generator_state());
    for (const auto& weight : net->parameters()) {
      all.push_back(weight);
      if (weight.grad().defined()) {
        all.push_back(weight.grad());
      }
      if (const auto found = adam->state().find(weight.unsafeGetTensorImpl());
          found != adam->state().end()) {
        const auto& moments = dynamic_cast<torch::optim::AdamParamState&>(*found->second);
        all.insert(all.end(),
                   {moments.exp_avg(), moments.exp_avg_sq(), torch::tensor(moments.step())});
      }
    }
    if (estimator) {
      all.push_back(torch::tensor(static_cast<int64_t>(estimator->step())));
      all.push_back(estimator->options().guess->predict(
          {.position = flat_copy(net->parameters()), .loss_at = {}}));
    }
    std::ranges::for_each(all, [](at::Tensor& tensor) { tensor = tensor.to(at::kDouble); });
    return flat_copy(all);
  }

  LookAheadTuner::DrawBatch batches() {
    return [this](uint64_t) { return [this] { return loss(); }; };
  }

  nn::Sequential net{nullptr};
  at::Tensor inputs;
  std::unique_ptr<torch::optim::Adam> adam;
  std::unique_ptr<Estimator> estimator;
};

/// A validation loss that has each of `losses` in turn.
LookAheadTuner::DrawBatch scripted(const std::vector<double>& losses) {
  return [losses](uint64_t) {
    return [losses, next = size_t{0}]() mutable { return torch::tensor(losses.at(next++)); };
  };
}

}  // namespace

TEST_CASE("A round keeps its winner's training, and no trace of the rest", "[joint][tuner]") {
  const bool forward_only = GENERATE(false, true);
  const int earlier_steps = GENERATE(0, 3);
  const size_t winner = GENERATE(0, 1, 2);
  CAPTURE(forward_only, earlier_steps, winner);
  const double rate = 0.01 * std::exp(std::vector{0.0, 0.2, -0.2}[winner]);

  Rig plain(forward_only);
  plain.train(earlier_steps);
  plain.adam->param_groups()[0].options().set_lr(rate);
  plain.train(2);
  const auto expected = plain.state();

  Rig rig(forward_only);
  rig.train(earlier_steps);
  LookAheadTuner tuner(*rig.net, *rig.adam, {}, kOnlyRounds, rig.feed());
  size_t validations = 0;
  const auto step = tuner.step(rig.batches(), [&](uint64_t) {
    return [&] {
      REQUIRE_FALSE(rig.net->ptr(2)->is_training());
      rig.net->buffers()[0].add_(torch::rand({}));
      return torch::tensor(validations++ == winner ? 1.0 : 2.0);
    };
  });
  REQUIRE((step.move == LookAheadMove::kTune && step.loss == 1));
  REQUIRE(rig.rate() == rate);
  REQUIRE(rig.state().equal(expected));
  REQUIRE(tuner.evaluations() == optim::Evaluations{.values = 3, .gradients = 6});
}

TEST_CASE("A warm-up, a failed round and an exception all leave no trace", "[joint][tuner]") {
  Rig rig(GENERATE(false, true));
  rig.train(GENERATE(0, 3));
  rig.net->ptr(2)->train(GENERATE(true, false));
  const bool dropping = rig.net->ptr(2)->is_training();
  const auto before = rig.state();
  const Hyperparameters others{{.name = "other", .value = 1}};
  auto options = kOnlyRounds;
  options.coarse_rounds = 1;
  LookAheadTuner tuner(*rig.net, *rig.adam, others, options, rig.feed());
  const auto require_no_trace = [&](double rate) {
    REQUIRE(rig.state().equal(before));
    REQUIRE((rig.net->is_training() && rig.net->ptr(2)->is_training() == dropping));
    REQUIRE_THAT(rig.rate(), WithinRel(rate, 1e-14));
    REQUIRE(others["other"] == 1);
  };

  // Ties keep the rate, and the warm-up's end halves it.
  REQUIRE(tuner.step(rig.batches(), scripted({1, 1, 1})).move == LookAheadMove::kWarmUp);
  require_no_trace(0.005);

  REQUIRE_THROWS_AS(tuner.step(rig.batches(), scripted({2, 1})), std::out_of_range);
  require_no_trace(0.005);
  const auto throws_late = [&](uint64_t) {
    return [&] { return rig.rate() < 0.005 ? throw std::runtime_error("late") : rig.loss(); };
  };
  REQUIRE_THROWS_WITH(tuner.step(throws_late, rig.batches()), ContainsSubstring("late"));
  require_no_trace(0.005);
  REQUIRE(tuner.iterations() == 1);

  REQUIRE(tuner.step(rig.batches(), scripted({NAN, HUGE_VAL, -HUGE_VAL})).loss == HUGE_VAL);
  require_no_trace(0.005 * std::exp(-0.2));
  rig.inputs[0][0] = NAN;
  REQUIRE(tuner.step(rig.batches(), scripted({1, 1, 1})).loss == HUGE_VAL);
  require_no_trace(0.005 * std::exp(-0.4));
}

TEST_CASE("A training batch with a NaN spoils no weight or buffer", "[joint][tuner]") {
  Rig rig(false);
  auto options = kOnlyRounds;
  options.train_probability = 1 - 1e-9;
  LookAheadTuner tuner(*rig.net, *rig.adam, {}, options);
  const auto weights = flat_copy(rig.net->parameters());
  const auto buffers = flat_copy(rig.net->buffers());
  rig.inputs[0][0] = NAN;
  REQUIRE(tuner.step(rig.batches(), rig.batches()).loss == HUGE_VAL);
  REQUIRE(flat_copy(rig.net->parameters()).equal(weights));
  REQUIRE(flat_copy(rig.net->buffers()).equal(buffers));
}

TEST_CASE("The tuner backs off further if an estimator feeds it", "[joint][tuner]") {
  nn::Linear net(1, 1);
  optim::SGD sgd(net->parameters(), 1e-5);
  Estimator estimator(*net);
  LookAheadTuner tuner(*net, sgd, Hyperparameters{}, {.budget = 400}, estimator);
  const auto training = [&](uint64_t) { return [&] { return net->weight.sum(); }; };
  // A higher rate always wins.
  const auto validation = [&](uint64_t) {
    return [&] { return torch::tensor(1 / tuner.learning_rate()); };
  };
  for (int round = 0; round < 9; ++round) {
    tuner.step(training, validation);
  }
  REQUIRE_THAT(tuner.learning_rate(), WithinRel(1e-5 * std::exp(11.5) * 0.03, 1e-12));
}

TEST_CASE("The tuner follows its schedule, and spends its budget", "[joint][tuner]") {
  nn::Linear net(1, 1);
  using Group = torch::optim::OptimizerParamGroup;
  optim::SGD sgd(
      {Group({net->weight}), Group({net->bias}, std::make_unique<optim::SGDOptions>(2e-5))}, 1e-5);
  const Hyperparameters others{
      {.name = "c", .value = 1, .low = 0.99, .high = 1.01, .scale = Scale::kLog}};
  LookAheadTuner tuner(*net, sgd, others, {.budget = 400, .train_probability = 0.8});
  const auto training = [&](uint64_t) { return [&] { return net->weight.sum(); }; };
  // In the warm-up a higher rate always wins. Later it loses 0.03, less than the first bias gains.
  double slope = -1;
  const auto validation = [&](uint64_t) {
    return [&] {
      REQUIRE((others["c"] >= 0.99 && others["c"] <= 1.01));
      return torch::tensor(std::pow(tuner.learning_rate(), slope));
    };
  };
  for (int round = 0; round < 9; ++round) {
    REQUIRE(tuner.step(training, validation).move == LookAheadMove::kWarmUp);
  }
  REQUIRE(tuner.cost() == 9 * 32);
  REQUIRE_THAT(tuner.learning_rate(), WithinRel(1e-5 * std::exp(11.5) / 2, 1e-12));
  REQUIRE(others["c"] != 1);

  slope = 0.03;
  std::set<double> moves;
  while (!tuner.finished()) {
    const double rate = tuner.learning_rate();
    const bool bias_wins = 0.15 * (1 - (tuner.cost() / 400)) > slope;
    double expected = 0;
    if (tuner.step(training, validation).move == LookAheadMove::kTune) {
      expected = bias_wins ? 0.2 : -0.2;
    }
    REQUIRE_THAT(std::log(tuner.learning_rate() / rate), WithinAbs(expected, 1e-12));
    moves.insert(expected);
  }
  REQUIRE(moves.size() == 3);
  REQUIRE(tuner.cost() == 400);
  REQUIRE(sgd.param_groups()[1].options().get_lr() == 2 * tuner.learning_rate());
  REQUIRE_THROWS_WITH(tuner.step(training, validation), ContainsSubstring("is spent"));
}

TEST_CASE("Saving and loading resumes the tuner bit for bit", "[joint][tuner]") {
  struct Run {
    Classifier problem{{6, 5, 3}, 32};
    optim::Momentum momentum{problem.mlp->parameters(), 0.1};
    Estimator estimator{*problem.mlp, {.population = 4, .backend = Backend::kFused}};
    Hyperparameters others{{.name = "other"}};
    LookAheadTuner tuner;

    explicit Run(uint64_t seed)
        : tuner(*problem.mlp, momentum, others,
                {.look_ahead_steps = 2, .coarse_rounds = 1, .train_probability = 0.6, .seed = seed},
                estimator) {}

    at::Tensor after(int steps) {
      const auto draw = [&](uint64_t seed) {
        const auto first = static_cast<int64_t>(seed % 24);
        return problem.mlp->cross_entropy(problem.inputs.narrow(0, first, 8),
                                          problem.labels.narrow(0, first, 8));
      };
      for (int i = 0; i < steps; ++i) {
        tuner.step(draw, draw);
      }
      return flat_copy(problem.mlp->parameters());
    }
  };
  Run first(3);
  Run second(4);
  const auto halfway = first.after(GENERATE(2, 8));
  transfer(first.problem.mlp, second.problem.mlp);
  transfer(first.tuner, second.tuner);
  const auto end = first.after(8);
  REQUIRE_FALSE(end.equal(halfway));
  REQUIRE(second.after(8).equal(end));
  REQUIRE(second.others["other"] == first.others["other"]);
  REQUIRE(second.tuner.cost() == first.tuner.cost());

  Rig rig(false);
  LookAheadTuner other(*rig.net, *rig.adam);
  REQUIRE_THROWS_WITH(transfer(first.tuner, other), ContainsSubstring("shapes"));
}

TEST_CASE("A round gives each of LibTorch's optimisers its state back", "[joint][tuner]") {
  const int kind = GENERATE(range(0, 5));
  CAPTURE(kind);
  const auto weights_after = [&](bool warm_up) {
    namespace stock = torch::optim;
    Classifier problem({3, 4, 2}, 8, Activation::kTanh);
    const auto weights = problem.mlp->parameters();
    const std::vector<std::shared_ptr<stock::Optimizer>> all{
        std::make_shared<stock::SGD>(weights, stock::SGDOptions(0.1).momentum(0.9)),
        std::make_shared<stock::AdamW>(weights, stock::AdamWOptions(0.1).amsgrad(true)),
        std::make_shared<stock::RMSprop>(weights, stock::RMSpropOptions(0.01).momentum(0.5)),
        std::make_shared<stock::Adagrad>(weights, 0.1),
        std::make_shared<stock::LBFGS>(weights, stock::LBFGSOptions(0.1).max_iter(3))};
    const detail::TrainingStep training("test", *all[kind], {});
    optim::Evaluations counts;
    training.take(problem.objective(), counts);
    if (warm_up) {
      LookAheadTuner(*problem.mlp, *all[kind], {}, {.look_ahead_steps = 2})
          .step([&](uint64_t) { return problem.objective(); }, scripted({1, 1, 1}));
    }
    training.take(problem.objective(), counts);
    return flat_copy(weights);
  };
  REQUIRE(weights_after(true).equal(weights_after(false)));
}

TEST_CASE("A round with LeanES is its winner's steps, with no backward pass", "[joint][tuner]") {
  Classifier problem({3, 4, 2}, 8);
  const Classifier twin({3, 4, 2}, 8);
  for (const auto& parameter : problem.mlp->parameters()) {
    forbid_backward_pass(parameter);
  }
  optim::LeanES es(*problem.mlp, 0.01, {.population = 2});
  LookAheadTuner(*problem.mlp, es, {}, kOnlyRounds)
      .step([&](uint64_t) { return problem.objective(); }, scripted({2, 1, 2}));

  optim::LeanES plain(*twin.mlp, 0.01 * std::exp(0.2), {.population = 2});
  plain.descend(twin.objective());
  plain.descend(twin.objective());
  REQUIRE(flat_copy(problem.mlp->parameters()).equal(flat_copy(twin.mlp->parameters())));
}

TEST_CASE("The manual's tuner learns from a rate far too low or too high", "[joint][tuner]") {
  torch::manual_seed(0);
  const auto inputs = torch::randn({1024, 10});
  const auto labels = inputs.slice(1, 0, 3).argmax(1);
  nn::Sequential net(nn::Linear(10, 32), nn::ReLU(), nn::Linear(32, 3));
  const auto batches = [&](int64_t first, int64_t last, int64_t size) {
    return [&, first, last, size](uint64_t seed) {
      const auto start = first + static_cast<int64_t>(seed % (last - first - size + 1));
      return [&, start, size] {
        return nn::functional::cross_entropy(net->forward(inputs.narrow(0, start, size)),
                                             labels.narrow(0, start, size));
      };
    };
  };

  torch::optim::SGD sgd(net->parameters(), GENERATE(1e-5, 10.0));
  auto& options = dynamic_cast<torch::optim::SGDOptions&>(sgd.param_groups()[0].options());
  const Hyperparameters others{{.name = "decay",
                                .value = 1e-4,
                                .low = 1e-6,
                                .high = 0.1,
                                .scale = Scale::kLog,
                                .apply = [&](double value) { options.weight_decay(value); }}};
  LookAheadTuner tuner(*net, sgd, others, {.budget = 1000, .seed = 7});
  while (!tuner.finished()) {
    tuner.step(batches(0, 768, 64), batches(768, 1024, 128));
  }
  REQUIRE(options.weight_decay() == others["decay"]);
  REQUIRE(options.lr() == tuner.learning_rate());
  // Chance is ln 3, where a fixed rate of 1e-5 stays.
  REQUIRE(batches(768, 1024, 256)(0)().item<double>() < 0.3);
}

TEST_CASE("What the tuner cannot do is refused with the rule", "[joint][tuner]") {
  Rig rig(false);
  const auto refused = [&](const optim::LookAheadOptions& options, const char* rule) {
    REQUIRE_THROWS_WITH(LookAheadTuner(*rig.net, *rig.adam, {}, options), ContainsSubstring(rule));
  };
  refused({.budget = 288}, "cover the warm-up and one step, which cost 289");
  refused({.look_ahead_steps = 0}, "look_ahead_steps must be finite and positive");
  refused({.min_learning_rate = 0.1}, "rate must be from min_learning_rate");
  refused({.train_probability = 1}, "below 1");
  refused({.bias = -1}, "bias must be finite and not negative");
  LookAheadTuner tuner(*rig.net, *rig.adam);
  REQUIRE_THROWS_WITH(tuner.step(rig.batches(), scripted({-1})),
                      ContainsSubstring("must not be negative"));

  struct Forgetful : torch::optim::Adam {
    using Adam::Adam;
    void save(torch::serialize::OutputArchive& /*archive*/) const override {}
  };
  Forgetful forgetful(rig.net->parameters());
  rig.loss().backward();
  forgetful.step();
  REQUIRE_THROWS_WITH(LookAheadTuner(*rig.net, forgetful).step(rig.batches(), rig.batches()),
                      ContainsSubstring("must override save and load"));
  REQUIRE(forgetful.state().size() == rig.net->parameters().size());
}

}  // namespace fwdgrad::testing
