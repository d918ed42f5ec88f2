#include <sstream>

#include "support/testing.h"

namespace fwdgrad::testing {

TEST_CASE("Guided directions give the stated mean and variance", "[guide]") {
  constexpr int64_t kProblems = 40'000;
  const bool unbiased = GENERATE(false, true);
  const auto x = torch::zeros({kProblems, 6}, at::kDouble);
  const auto g = torch::linspace(-1, 2, 6, at::kDouble);
  const auto noise = std::make_shared<GuidedNoise>(
      Guide{.history = 2, .mix = 0.3, .scale = 2, .unbiased = unbiased, .from_estimates = false});
  Estimator estimator({x}, {.population = 2, .problem_dims = 1, .noise = noise});
  // The first is forgotten.
  const auto surrogates = torch::stack({g.cos(), g + 1, g.square()});
  for (int64_t i = 0; i < 3; ++i) {
    noise->add_surrogate(surrogates[i].expand_as(x));
  }
  const auto u = std::get<0>(torch::linalg_qr(surrogates.slice(0, 1).t()));
  const auto c = (0.3 / 6 * torch::eye(6, at::kDouble)) + (0.7 / 2 * u.mm(u.t()));
  const auto cg = c.mv(g);
  const auto mean = unbiased ? g : 2 * cg;
  const auto variance = unbiased ? ((c.inverse().trace() * g.dot(cg)) + g.dot(g)) / 2
                                 : 4 * (g.dot(cg) + cg.dot(cg)) / 2;

  const Objective loss = [&] { return x.matmul(g); };
  REQUIRE_THAT(diagnose(estimator, loss, {.samples = 10}).predicted_variance.value_or(0),
               WithinRel((variance / g.dot(g)).item<double>(), 1e-10));
  const auto estimates = estimator.estimate(loss).dense();
  REQUIRE(worst_z_score(estimates, mean) < 4);
  REQUIRE(worst_z_score((estimates - mean).square().sum(1), variance) < 4);
}

TEST_CASE("Until there is a surrogate, a guide only scales the estimate", "[guide]") {
  const Classifier problem({4, 5, 3}, 6);
  const auto noise = std::make_shared<GuidedNoise>(Guide{.from_estimates = false});
  Estimator estimator(*problem.mlp, {.population = 3, .noise = noise});
  if (GENERATE(false, true)) {
    noise->add_surrogate(torch::zeros(43));
  }
  REQUIRE(relative_gap(estimator.estimate(problem.objective()).dense(),
                       problem.estimate({.population = 3}).dense() * 2 / 43) < 1e-10);
  noise->set_state({at::Tensor()});
  noise->add_surrogate(torch::zeros(42));
  REQUIRE_THROWS_WITH(noise->add_surrogate(torch::zeros(43)), ContainsSubstring("[43]"));
  REQUIRE_THROWS_WITH(estimator.estimate(problem.objective()), ContainsSubstring("[43]"));
}

TEST_CASE("Past estimates guide the next, and are saved with the estimator", "[guide]") {
  const Classifier problem({4, 5, 3}, 6);
  const EstimatorOptions options{
      .population = 200, .probe = Antithetic{}, .guide = Guide{.history = 2}};
  Estimator estimator(*problem.mlp, options);
  const auto first = estimator.estimate(problem.objective()).dense();
  // Along the guide, a direction has the variance 1/2 + D/2 = 22, which 200 give to within 10%.
  const auto along = estimator.directions()->project(first / first.norm()).square().mean();
  REQUIRE_THAT(along.item<double>(), WithinRel(22, 0.4));

  std::stringstream file;
  torch::save(estimator, file);
  Estimator resumed(*problem.mlp, options);
  torch::load(resumed, file);
  REQUIRE(resumed.estimate(problem.objective())
              .dense()
              .equal(estimator.estimate(problem.objective()).dense()));
  Estimator unguided(*problem.mlp);
  REQUIRE_THROWS_WITH(torch::load(unguided, file), ContainsSubstring("has no guide"));
  REQUIRE_THROWS_WITH(Estimator(*problem.mlp, {.guide = Guide{.from_estimates = false}}),
                      ContainsSubstring("GuidedNoise"));
}

}  // namespace fwdgrad::testing
