#include <cmath>

#include "joint/bowl.h"
#include "support/guesses.h"

namespace fwdgrad::testing {

TEST_CASE("Each iteration of JD is a gradient step in x or a sweep in y", "[joint][jd]") {
  constexpr int kIterations = 400;
  const Bowl bowl;
  torch::optim::SGD sgd({bowl.x}, 0.25);
  optim::JointDescent jd(sgd, {bowl.y},
                         {.train_probability = 0.3, .min_radius = 0x1p-12, .cache_loss = true});
  bool cached = false;
  for (int i = 0; i < kIterations; ++i) {
    const auto z = bowl.z();
    const auto counts = jd.evaluations();
    const auto before = bowl.loss().item<double>();
    const double loss = jd.descend(bowl.objective());
    const bool trained = jd.evaluations().gradients > counts.gradients;
    const auto expected = trained ? z - (0.25 * bowl.curvatures * z) : z;
    REQUIRE(bowl.x.allclose(expected.slice(0, 0, 3), 1e-14, 0));
    REQUIRE((!trained || bowl.y.equal(z.slice(0, 3))));
    REQUIRE(loss == (trained ? before : bowl.loss().item<double>()));
    REQUIRE(bowl.loss().item<double>() <= before);
    const int sweep = cached ? 13 : 14;
    REQUIRE(jd.evaluations().values - counts.values == (trained ? 0 : sweep));
    cached = !trained;
  }
  REQUIRE(bowl.loss().item<double>() < 1e-8);
  // The standard deviation is 9.2.
  REQUIRE(std::abs(jd.evaluations().gradients - 120) < 37);
}

TEST_CASE("Fed by an Estimator, JD runs no backward pass and keeps the tuned path", "[joint][jd]") {
  const Classifier problem({6, 5, 3}, 8);
  const Classifier twin({6, 5, 3}, 8);
  for (const auto& parameter : problem.mlp->parameters()) {
    forbid_backward_pass(parameter);
  }
  // The fused backend throws on any other closure.
  const EstimatorOptions options{.population = 3, .seed = 4, .backend = Backend::kFused};
  Estimator estimator(*problem.mlp, options);
  torch::optim::Adam adam(problem.mlp->parameters(), 0.01);
  optim::JointDescent jd(adam, Hyperparameters{{.name = "unused"}}, {.min_radius = 1}, estimator);
  for (int i = 0; i < 12; ++i) {
    jd.step(problem.objective());
  }

  Estimator twin_estimator(*twin.mlp, options);
  torch::optim::Adam twin_adam(twin.mlp->parameters(), 0.01);
  REQUIRE(jd.evaluations().gradients > 1);
  for (int64_t i = 0; i < jd.evaluations().gradients; ++i) {
    twin_adam.zero_grad();
    twin_estimator.backward(twin.objective());
    twin_adam.step();
  }
  REQUIRE(flat_copy(problem.mlp->parameters()).equal(flat_copy(twin.mlp->parameters())));
}

TEST_CASE("JD trains with optimisers that call the loss themselves", "[joint][jd]") {
  const Bowl bowl;
  std::unique_ptr<torch::optim::Optimizer> trainer;
  SECTION("LBFGS") { trainer = std::make_unique<torch::optim::LBFGS>(std::vector{bowl.x}); }
  SECTION("Forward-only") {
    forbid_backward_pass(bowl.x);
    SECTION("GLD") { trainer = std::make_unique<optim::GLDSearch>(std::vector{bowl.x}); }
    SECTION("BFG") {
      trainer = std::make_unique<optim::BFG>(
          std::vector{bowl.x}, 0.25,
          EstimatorOptions{.population = 4, .guess = guess_named("bootstrapped", 0.5)});
    }
    SECTION("LeanES") {
      trainer = std::make_unique<optim::LeanES>(std::vector{bowl.x}, 0.15,
                                                EstimatorOptions{.population = 4});
    }
    Estimator estimator({bowl.x});
    REQUIRE_THROWS_WITH(optim::JointDescent(*trainer, {bowl.y}, {}, estimator),
                        ContainsSubstring("takes no feed"));
  }
  optim::JointDescent jd(*trainer, {bowl.y}, {.min_radius = 1e-3});
  descend_for(150, jd, bowl.objective());
  REQUIRE(bowl.loss().item<double>() < 1e-4);
}

TEST_CASE("A loss or gradient that is not finite never reaches the trainer", "[joint][jd]") {
  const auto dtype = GENERATE(at::kFloat, at::kDouble);
  const auto x = torch::zeros({2}, dtype).requires_grad_();
  torch::optim::Adam adam({x}, torch::optim::AdamOptions(0.1).weight_decay(1));
  optim::JointDescent jd(adam, {torch::zeros({1})}, {.train_probability = 1 - 1e-9});
  REQUIRE(jd.descend([&] { return x.sum() * NAN; }) == HUGE_VAL);
  REQUIRE(jd.descend([&] { return x.sqrt().sum(); }) == HUGE_VAL);
  REQUIRE(jd.descend([] { return torch::tensor(HUGE_VAL); }) == HUGE_VAL);
  REQUIRE(jd.evaluations() == optim::Evaluations{.gradients = 3, .failures = 3});
  REQUIRE(adam.state().empty());
  REQUIRE(x.count_nonzero().item<int64_t>() == 0);
  REQUIRE(jd.descend([&] { return x.sum(); }) == 0);
  REQUIRE(x.lt(0).all().item<bool>());
}

TEST_CASE("A training step that overflows, or fails halfway, is undone", "[joint][jd]") {
  const auto x = torch::ones({2}).requires_grad_();
  const auto y = torch::zeros({1});
  constexpr optim::JointDescentOptions kOnlyTraining{.train_probability = 1 - 1e-9};
  SECTION("Overflow") {
    torch::optim::SGD sgd({x}, 10);
    optim::JointDescent jd(sgd, {y}, kOnlyTraining);
    REQUIRE(jd.descend([&] { return (x - 1).mul(3e38).sum(); }) == HUGE_VAL);
    REQUIRE(jd.evaluations() == optim::Evaluations{.gradients = 1, .failures = 1});
    REQUIRE(x.eq(1).all().item<bool>());
    // This gradient's sum overflows, but nothing else does.
    sgd.param_groups()[0].options().set_lr(1e-38);
    REQUIRE(jd.descend([&] { return (x - 1).mul(3e38).sum(); }) == 0);
    REQUIRE(x.allclose(torch::full({2}, -2.0)));
  }
  SECTION("LBFGS leaves the loss's domain") {
    torch::optim::LBFGS lbfgs({x}, torch::optim::LBFGSOptions(10));
    optim::JointDescent jd(lbfgs, {y}, kOnlyTraining);
    REQUIRE(jd.descend([&] { return x.log().sum(); }) == HUGE_VAL);
    REQUIRE(jd.evaluations() == optim::Evaluations{.gradients = 2, .failures = 1});
    REQUIRE(x.eq(1).all().item<bool>());
  }
}

TEST_CASE("Momentum does not repeat a step that failed", "[joint][jd]") {
  const auto x = torch::ones({2}).requires_grad_();
  const auto options = torch::optim::SGDOptions(10).momentum(0.9);
  std::unique_ptr<torch::optim::Optimizer> trainer;
  double bad_slope = 3e38;
  SECTION("SGD") { trainer = std::make_unique<torch::optim::SGD>(std::vector{x}, options); }
  SECTION("Momentum") { trainer = std::make_unique<optim::Momentum>(std::vector{x}, 100.0); }
  SECTION("BFG, which steps before its loss is seen") {
    trainer = std::make_unique<optim::BFG>(
        std::vector{x}, options,
        EstimatorOptions{.population = 4, .guess = guess_named("bootstrapped", 0.5)});
    bad_slope = NAN;
  }
  optim::JointDescent jd(*trainer, {torch::zeros({1})}, {.train_probability = 1 - 1e-9});
  REQUIRE(jd.descend([&] { return (x - 1).mul(bad_slope).sum(); }) == HUGE_VAL);
  REQUIRE(trainer->state().empty());
  descend_for(3, jd, [&] { return x.sum() / 1000; });
  REQUIRE(jd.evaluations().failures == 1);
  REQUIRE((x.sum().item<double>() < 2 && x.sum().item<double>() > 1));
}

TEST_CASE("JD takes sparse gradients", "[joint][jd]") {
  nn::Embedding table(nn::EmbeddingOptions(4, 2).sparse(true));
  const auto expected = table->weight.detach().clone();
  expected[1] -= 0.5;
  torch::optim::SGD sgd(table->parameters(), 0.5);
  optim::JointDescent jd(sgd, {torch::zeros({1})}, {.train_probability = 1 - 1e-9});
  jd.descend([&] { return table(torch::tensor({1})).sum(); });
  jd.descend([&] {
    return (table(torch::tensor({1})) - table(torch::tensor({1})).detach()).sqrt().sum();
  });
  REQUIRE(table->weight.equal(expected));
}

TEST_CASE("A file resumes JD with its trainer and estimator, or is refused", "[joint][jd]") {
  const Bowl original;
  const Bowl resumed;
  Estimator first_estimator({original.x}, {.seed = 2, .guess = guess_named("bias", 0.1)});
  Estimator second_estimator({resumed.x}, {.guess = guess_named("bias", 0.1)});
  torch::optim::Adam first_adam({original.x}, 0.1);
  torch::optim::Adam second_adam({resumed.x}, 0.7);
  optim::JointDescent first(first_adam, {original.y}, {.seed = 9}, first_estimator);
  optim::JointDescent second(second_adam, {resumed.y}, {}, second_estimator);
  require_exact_resumption(original, first, resumed, second);

  torch::optim::SGD sgd({resumed.x}, 0.1);
  optim::JointDescent by_sgd(sgd, {resumed.y}, {}, second_estimator);
  REQUIRE_THROWS_WITH(transfer(first, by_sgd), ContainsSubstring("torch::optim::Adam"));
  optim::JointDescent by_backprop(second_adam, {resumed.y});
  REQUIRE_THROWS_WITH(transfer(first, by_backprop), ContainsSubstring("holds an estimator"));
  REQUIRE(by_backprop.iterations() == 0);
  REQUIRE(second_adam.state().size() == 1);
}

TEST_CASE("Impossible settings of JD are refused with the rule", "[joint][jd]") {
  const Bowl bowl;
  torch::optim::SGD sgd({bowl.x}, 0.1);
  const double probability = GENERATE(0.0, 1.0, NAN);
  REQUIRE_THROWS_WITH(optim::JointDescent(sgd, {bowl.y}, {.train_probability = probability}),
                      ContainsSubstring("above 0 and below 1"));
  REQUIRE_THROWS_WITH(optim::JointDescent(sgd, {bowl.x}), ContainsSubstring("listed as both"));
  REQUIRE_THROWS_WITH(optim::JointDescent(sgd, Hyperparameters{}), ContainsSubstring("empty"));
}

}  // namespace fwdgrad::testing
