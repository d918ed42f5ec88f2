#include <sstream>

#include "support/guesses.h"

namespace fwdgrad::testing {

TEST_CASE("BFG steps by the gradient's projection on the averaged guess", "[optim][bfg]") {
  const bool dual = GENERATE(true, false);
  const auto quadratic =
      Quadratic::diagonal(torch::ones({5}, at::kDouble), torch::linspace(0.1, 1, 5));
  optim::BFG bfg(*quadratic, 0.4,
                 {.probe = dual ? Probe(Dual{}) : Antithetic{.sigma = 0.1},
                  .guess = guess_named("synthetic", 0.3)});
  auto m = torch::zeros({5}, at::kDouble);
  for (int step = 0; step < 6; ++step) {
    const auto g = quadratic->gradient();
    m = 0.7 * m + 0.3 * g;
    const auto expected = quadratic->x.detach() - 0.4 * m * m.dot(g) / m.dot(m);
    bfg.step([&] { return quadratic->forward(); });
    REQUIRE(relative_gap(quadratic->x, expected) < 1e-13);
  }
}

TEST_CASE("BFG keeps each group's rate, and takes the curvature-aware step", "[optim][bfg]") {
  const auto a = torch::ones({2}, at::kDouble);
  const auto b = torch::ones({1}, at::kDouble);
  using Group = torch::optim::OptimizerParamGroup;
  optim::BFG bfg(
      {Group({a}), Group({b}, std::make_unique<optim::BFGOptions>(0.25))}, 1,
      {.guess = guess_named("synthetic", 1), .guess_use = BestStepAlongGuess{.sigma = 1}});
  const auto loss = [&] { return 7 * (a.square().sum() + b.square().sum()); };
  REQUIRE_THAT(bfg.descend(loss).curvature.item<double>(), WithinAbs(14, 1e-12));
  REQUIRE(relative_gap(torch::cat({a, b}), torch::tensor({0.0, 0.0, 0.75})) < 1e-13);

  REQUIRE_THROWS_WITH(bfg.step(nullptr), ContainsSubstring("needs a closure"));
  bfg.add_param_group(Group({torch::ones({1})}));
  REQUIRE_THROWS_WITH(bfg.step(loss), ContainsSubstring("after construction"));
  REQUIRE_THROWS_WITH(optim::BFG({a}, 1, {}), ContainsSubstring("must hold a guess"));
}

TEST_CASE("Saving and loading resumes BFG and its guess bit for bit", "[optim][bfg]") {
  const std::string name = GENERATE("synthetic", "bias");
  const auto ten_steps = [](optim::BFG& bfg, const Classifier& problem) {
    for (int step = 0; step < 10; ++step) {
      bfg.descend(problem.objective());
    }
    return flat_copy(problem.mlp->parameters());
  };
  const Classifier original({6, 5, 3}, 8);
  optim::BFG first(*original.mlp, 0.1, {.guess = guess_named(name, 0.01)});
  const auto halfway = ten_steps(first, original);
  std::stringstream weights;
  std::stringstream state;
  torch::save(original.mlp, weights);
  torch::save(first, state);

  Classifier resumed({6, 5, 3}, 8);
  optim::BFG second(*resumed.mlp, 0.7, {.guess = guess_named(name, 0.01)});
  torch::load(resumed.mlp, weights);
  torch::load(second, state);
  const auto end = ten_steps(first, original);
  REQUIRE_FALSE(end.equal(halfway));
  REQUIRE(ten_steps(second, resumed).equal(end));
}

}  // namespace fwdgrad::testing
