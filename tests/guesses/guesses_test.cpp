#include "support/guesses.h"

#include <sstream>

namespace fwdgrad::testing {
namespace {

/// The paper's updates in dense algebra, from the true gradient.
class GuessByFormula {
 public:
  GuessByFormula(std::string name, double beta, int64_t dimension)
      : name_(std::move(name)),
        beta_(beta),
        vector_(torch::zeros({dimension}, at::kDouble)),
        matrix_(vector_.diag()) {}

  at::Tensor estimate(const at::Tensor& x, const at::Tensor& g, const at::Tensor& e) {
    const auto p = e.t().mm(e) / e.size(0);
    if (name_ == "synthetic") {
      vector_ = (1 - beta_) * vector_ + beta_ * g;
    }
    const auto m = matrix_.mv(x) + vector_;
    const auto r = p.mv(g - m);
    if (name_ == "bootstrapped") {
      vector_ = (1 - beta_) * vector_ + beta_ * p.mv(g);
    }
    if (name_.ends_with("bias")) {
      vector_ += beta_ * r;
    }
    if (name_.starts_with("diagonal")) {
      matrix_ += beta_ * (r * x).diag();
    }
    if (name_ == "dense") {
      matrix_ += beta_ * r.outer(x);
    }
    return r + m;
  }

 private:
  std::string name_;
  double beta_;
  at::Tensor vector_;
  at::Tensor matrix_;
};

void take_guided_steps(const Classifier& problem, Estimator& estimator, int steps) {
  optim::SGD sgd(problem.mlp->parameters(), 0.05);
  for (int step = 0; step < steps; ++step) {
    sgd.zero_grad();
    estimator.backward(problem.objective());
    sgd.step();
  }
}

}  // namespace

TEST_CASE("Each control variate follows its formula on a network", "[guess]") {
  const auto name = GENERATE(from_range(kGuesses));
  const auto backend = GENERATE(Backend::kFused, Backend::kTorch);
  const bool dual = GENERATE(true, false);
  const auto distribution = GENERATE(Distribution::kGaussian, Distribution::kOrthogonal);
  CAPTURE(name, backend, dual, distribution);
  const Classifier problem({6, 5, 3}, 9, Activation::kTanh);
  const auto parameters = problem.mlp->parameters();
  Estimator estimator(*problem.mlp, {.population = 7,
                                     .probe = dual ? Probe(Dual{}) : Antithetic{.sigma = 1e-5},
                                     .distribution = distribution,
                                     .backend = backend,
                                     .chunk_size = 3,
                                     .guess = guess_named(name, 0.05)});
  GuessByFormula formula(name, 0.05, 53);
  optim::SGD sgd(parameters, 0.1);
  for (int step = 0; step < 5; ++step) {
    const auto expected =
        formula.estimate(flat_copy(parameters), backprop(problem.objective(), parameters),
                         estimator.directions()->dense());
    sgd.zero_grad();
    const auto estimate = estimator.backward(problem.objective());
    REQUIRE(estimate.backend == backend);
    // ES is off by sigma squared times a third derivative, and by rounding over sigma.
    REQUIRE(relative_gap(estimate.dense(), expected) < (dual ? 1e-12 : 1e-7));
    sgd.step();
  }
}

TEST_CASE("A guess that learns from slopes never runs a backward pass", "[guess]") {
  const auto name = GENERATE(from_range(kGuesses));
  const auto x = torch::ones({3}, at::requires_grad());
  bool graph = false;
  Estimator({x}, {.guess = guess_named(name, 0.1)}).backward([&] {
    auto loss = x.square().sum();
    graph |= loss.grad_fn() != nullptr;
    return loss;
  });
  REQUIRE(graph == (name == "synthetic"));
}

TEST_CASE("Saving and loading resumes every guess bit for bit", "[guess]") {
  const auto name = GENERATE(from_range(kGuesses));
  const int before = GENERATE(0, 10);
  CAPTURE(name, before);
  const Classifier original({6, 5, 3}, 8);
  Estimator first(*original.mlp,
                  {.population = 4, .seed = ~0ULL, .guess = guess_named(name, 0.01)});
  take_guided_steps(original, first, before);
  std::stringstream weights;
  std::stringstream state;
  torch::save(original.mlp, weights);
  torch::save(first, state);
  take_guided_steps(original, first, 10);

  Classifier resumed({6, 5, 3}, 8);
  Estimator second(*resumed.mlp, {.population = 4, .guess = guess_named(name, 0.01)});
  take_guided_steps(resumed, second, 2);
  torch::load(resumed.mlp, weights);
  torch::load(second, state);
  take_guided_steps(resumed, second, 10);
  REQUIRE(flat_copy(resumed.mlp->parameters()).equal(flat_copy(original.mlp->parameters())));
}

TEST_CASE("A file for another guess or other shapes is refused", "[guess]") {
  const auto x = torch::ones({3});
  const auto load = [](const auto& from, auto&& into) {
    std::stringstream file;
    torch::save(from, file);
    torch::load(into, file);
  };
  const auto bias = guess_named("bias", 0.1);
  Estimator estimator({x}, {.guess = bias});
  estimator.estimate([&] { return x.sum(); });
  REQUIRE_THROWS_WITH(load(*bias, *guess_named("dense", 0.1)), ContainsSubstring("(bias)"));
  REQUIRE_THROWS_WITH(load(estimator, Estimator({x})), ContainsSubstring("has none"));
  REQUIRE_THROWS_WITH(load(Estimator({x}), estimator), ContainsSubstring("holds none"));
  REQUIRE_THROWS_WITH(load(Estimator({torch::ones({4})}), estimator), ContainsSubstring("[4]"));
  REQUIRE(estimator.step() == 1);

  const auto wider = torch::ones({4});
  const auto loaded = guess_named("bias", 0.1);
  load(*bias, *loaded);
  REQUIRE_THROWS_WITH(Estimator({wider}, {.guess = loaded}).estimate([&] { return wider.sum(); }),
                      ContainsSubstring("has shape [3]"));
}

TEST_CASE("Guesses refuse what they cannot do, with the rule", "[guess]") {
  const auto x = torch::ones({1'000'000});
  const auto estimate = [&](std::shared_ptr<Guess> guess) {
    Estimator({x}, {.guess = std::move(guess)}).estimate([&] { return x.sum(); });
  };
  REQUIRE_THROWS_WITH(estimate(guess_named("dense", 0.1)), ContainsSubstring("4e+12 bytes"));
  REQUIRE_THROWS_WITH(estimate(fixed_guess(torch::ones({2}))), ContainsSubstring("returned [2]"));
  REQUIRE_THROWS_WITH(BootstrappedGuess(1.5), ContainsSubstring("at most 1"));
  REQUIRE_THROWS_WITH(LearnedGuess({}), ContainsSubstring("above 0"));
  REQUIRE_THROWS_WITH(SyntheticGuess({}), ContainsSubstring("needs a source"));

  struct Own : Guess {
    [[nodiscard]] at::Tensor predict(const GuessContext& context) override {
      return context.position;
    }
  };
  std::stringstream file;
  REQUIRE_THROWS_WITH(torch::save(Own(), file), ContainsSubstring("must override"));
}

}  // namespace fwdgrad::testing
