#include <cmath>
#include <sstream>

#include "support/testing.h"

namespace fwdgrad::testing {
namespace {

/// Standard directions with the key of an estimator's first step.
at::Tensor first_normals(const std::vector<at::Tensor>& parameters, int64_t population) {
  return Estimator(parameters, {.population = population}).directions()->dense();
}

/// Tells each candidate's squared length, and returns those.
at::Tensor tell_lengths(Estimator& estimator) {
  const auto candidates = estimator.ask();
  const auto losses = candidates.dense().square().sum(-1);
  estimator.tell(candidates, losses);
  return losses;
}

}  // namespace

TEST_CASE("Scales multiply each tensor's or each weight's noise", "[scaled]") {
  const std::vector x{torch::zeros({2, 3}, at::kDouble), torch::zeros({2}, at::kDouble)};
  const auto noise = std::make_shared<ScaledNoise>(std::vector{2.0, 0.5});
  const Estimator estimator(x, {.population = 3, .probe = Plain{.sigma = 0.1}, .noise = noise});
  const auto z = first_normals(x, 3);
  const auto by_tensor = torch::tensor({2.0, 2.0, 2.0, 2.0, 2.0, 2.0, 0.5, 0.5});
  REQUIRE(relative_gap(estimator.ask().dense(), 0.1 * z * by_tensor) < 1e-15);

  const auto columns = torch::tensor({1.0, 2.0, 4.0});
  noise->set_scales({columns, torch::tensor({8.0, 16.0})});
  columns.zero_();
  const auto by_weight = torch::tensor({1.0, 2.0, 4.0, 1.0, 2.0, 4.0, 8.0, 16.0});
  REQUIRE(relative_gap(estimator.ask().dense(), 0.1 * z * by_weight) < 1e-15);
}

TEST_CASE("Scaled noise is plain noise in rescaled variables, and so is unbiased", "[scaled]") {
  const auto scales = torch::logspace(-3, 1, 5, 10, at::kDouble);
  const auto x = torch::linspace(1, 2, 5, at::kDouble);
  const auto y = x / scales;
  EstimatorOptions options{.population = 4, .probe = probe_number(GENERATE(0, 1, 2, 3))};
  const auto plain = Estimator({y}, options).estimate([&] { return (y * scales).sin().sum(); });
  options.noise = std::make_shared<ScaledNoise>(std::vector{scales});
  const auto scaled = Estimator({x}, options).estimate([&] { return x.sin().sum(); });
  REQUIRE(relative_gap(scaled.dense() * scales, plain.dense()) < 1e-12);
  REQUIRE(is_unbiased(options));
}

TEST_CASE("Scales that do not fit are refused", "[scaled]") {
  const std::vector x{torch::zeros({3})};
  const auto ask_with = [&](const auto& scales) {
    return Estimator(x, {.probe = Plain{}, .noise = std::make_shared<ScaledNoise>(scales)}).ask();
  };
  REQUIRE_THROWS_WITH(ask_with(std::vector{1.0, 2.0, 3.0}), ContainsSubstring("has 3 scales"));
  REQUIRE_THROWS_WITH(ask_with(std::vector{torch::ones({2})}), ContainsSubstring("shape [3]"));
  const double bad = GENERATE(0.0, -1.0, NAN, INFINITY);
  REQUIRE_THROWS_WITH(ScaledNoise(std::vector{bad}), ContainsSubstring("finite and positive"));
}

TEST_CASE("Sigma can be set between steps, and is saved once it has been", "[scaled]") {
  const auto x = torch::linspace(1, 2, 3, at::kDouble);
  const auto loss = [&] { return x.sin().sum(); };
  Estimator changed({x}, {.population = 2, .probe = OneSided{.sigma = 1}});
  std::stringstream before;
  torch::save(changed, before);
  changed.set_sigma(0.25);
  Estimator fresh({x}, {.population = 2, .probe = OneSided{.sigma = 0.25}});
  REQUIRE(changed.estimate(loss).dense().equal(fresh.estimate(loss).dense()));
  REQUIRE_THROWS_WITH(changed.set_sigma(0), ContainsSubstring("finite and positive"));
  REQUIRE_THROWS_WITH(Estimator({x}).set_sigma(1), ContainsSubstring("no sigma"));

  std::stringstream after;
  torch::save(changed, after);
  Estimator resumed({x}, {.population = 2, .probe = OneSided{.sigma = 3}});
  torch::load(resumed, after);
  REQUIRE(resumed.sigma() == 0.25);
  torch::load(resumed, before);
  REQUIRE(resumed.sigma() == 3);

  changed.set_sigma(1);
  std::stringstream set_back;
  torch::save(changed, set_back);
  torch::load(resumed, set_back);
  REQUIRE(resumed.sigma() == 1);
}

TEST_CASE("SNES's noise follows the published update, and then its path", "[scaled]") {
  const double path = GENERATE(0.0, 0.25);
  const bool pairs = GENERATE(false, true);
  const std::vector x{torch::ones({2, 2}, at::kDouble), torch::ones({3}, at::kDouble)};
  const auto noise = std::make_shared<SNESNoise>(SNESNoiseOptions{.path_weight = path});
  Estimator estimator(x, {.population = 10,
                          .probe = pairs ? Probe(Antithetic{.sigma = 0.5}) : Plain{.sigma = 0.5},
                          .rule = NESUtilities{},
                          .noise = noise});
  const auto z = (estimator.ask().dense() - 1) / 0.5;
  const auto utilities = nes_utilities(tell_lengths(estimator));

  const double eta = (3 + std::log(7)) / (5 * std::sqrt(7));
  const auto weights = pairs ? utilities.view({10, 2}).diff() : utilities;
  const double rate = 5.0 / 15;
  const auto first = std::sqrt(rate * (2 - rate)) * utilities.matmul(z) / weights.norm();
  const auto growth = (eta / 2 * utilities.matmul(z.square() - 1)) +
                      (path * rate / 2 * (first.square().mean() - 1).clamp_max(2));
  REQUIRE(relative_gap(flat_copy(noise->scales()), growth.exp()) < 1e-12);
  REQUIRE_FALSE(is_unbiased({.probe = Antithetic{}, .noise = noise}));
}

TEST_CASE("PGPE's noise follows its formula, within its limit", "[scaled]") {
  const double limit = GENERATE(0.2, 0.005);
  const auto x = torch::ones({6}, at::kDouble);
  const auto noise = std::make_shared<PGPENoise>(PGPENoiseOptions{.max_change = limit});
  const auto sigma = torch::linspace(0.5, 3, 6, at::kDouble);
  noise->set_scales({sigma});
  Estimator estimator(
      {x},
      {.population = 8, .probe = Antithetic{.sigma = 1}, .rule = CentredRanks{}, .noise = noise});
  const auto e = estimator.directions()->dense();
  const auto f = -centred_ranks(tell_lengths(estimator)).view({8, 2});

  REQUIRE(relative_gap(-x.grad(), -f.diff().div(2).mul(e).mean(0)) < 1e-12);
  const auto change = 0.1 * (f.mean(1, true) * (e.square() - sigma.square()) / sigma).mean(0);
  REQUIRE((change.abs() > limit * sigma).any().item<bool>() == (limit < 0.2));
  const auto expected = sigma + change.clamp(-limit * sigma, limit * sigma);
  REQUIRE(relative_gap(noise->scales()[0], expected) < 1e-12);
}

TEST_CASE("Independent problems adapt their own scales, and tied losses none", "[scaled]") {
  const auto noise = GENERATE(as<std::shared_ptr<ScaledNoise>>{}, std::make_shared<SNESNoise>(),
                              std::make_shared<PGPENoise>());
  const auto x = torch::ones({2, 3});
  Estimator estimator({x}, {.population = 6, .probe = Plain{}, .problem_dims = 1, .noise = noise});
  const auto candidates = estimator.ask();
  const auto losses = candidates.dense().square().sum(-1);
  losses.select(1, 1).fill_(NAN);
  estimator.tell(candidates, losses);
  REQUIRE(noise->scales()[0][0].ne(1).all().item<bool>());
  REQUIRE(noise->scales()[0][1].eq(1).all().item<bool>());
}

}  // namespace fwdgrad::testing
