#include <cmath>
#include <sstream>

#include "support/testing.h"

namespace fwdgrad::testing {
namespace {

/// Its curvatures span a factor of a million.
at::Tensor ellipsoid(const at::Tensor& points) {
  return points.square().matmul(torch::logspace(0, 6, points.size(-1), 10, points.options()));
}

void take_generations(optim::SNES& snes, int count) {
  for (int generation = 0; generation < count; ++generation) {
    const auto candidates = snes.ask();
    snes.tell(candidates, ellipsoid(candidates.dense()));
  }
}

}  // namespace

TEST_CASE("SNES solves the ellipsoid in 100 dimensions within 28,000 evaluations", "[snes]") {
  const auto x = torch::full({100}, 3, GENERATE(at::kDouble, at::kFloat));
  optim::SNES snes({x});
  REQUIRE(snes.ask().size() == 17);
  take_generations(snes, 28'000 / 17);
  REQUIRE(snes.best_loss() < 1e-8);
  REQUIRE_THAT(ellipsoid(snes.best()[0]).item<double>(), WithinRel(snes.best_loss(), 1e-5));
}

TEST_CASE("SNES moves its mean by the utilities, whatever the losses' scale", "[snes]") {
  const bool warped = GENERATE(false, true);
  const auto x = torch::linspace(1, 2, 4, at::kDouble);
  optim::SNES snes({x}, {.sigma = 0.3});
  const auto candidates = snes.ask();
  const auto losses = ellipsoid(candidates.dense());
  const auto expected = x + nes_utilities(losses).matmul(candidates.dense() - x);
  snes.tell(candidates, warped ? losses.log() : losses);
  REQUIRE(relative_gap(x, expected) < 1e-14);
}

TEST_CASE("SNES's step is ask and tell, with one call for each candidate", "[snes]") {
  const auto x = torch::ones({5}, at::kDouble);
  const auto y = x.clone();
  optim::SNES stepped({x}, {.population = 6});
  optim::SNES told({y}, {.population = 6});
  int calls = 0;
  for (int generation = 0; generation < 3; ++generation) {
    stepped.step([&] {
      ++calls;
      return ellipsoid(x);
    });
  }
  take_generations(told, 3);
  REQUIRE(x.equal(y));
  REQUIRE(calls == 18);
}

TEST_CASE("SNES ranks failures last, and stands still if all fail", "[snes]") {
  const auto x = torch::ones({3}, at::kDouble);
  optim::SNES snes({x}, {.population = 4});
  snes.tell(snes.ask(), std::vector<double>(4, NAN));
  REQUIRE(x.eq(1).all().item<bool>());
  REQUIRE(snes.sigma()[0].equal(x));
  REQUIRE(snes.best().empty());

  const auto candidates = snes.ask();
  snes.tell(candidates, torch::tensor({NAN, -INFINITY, 5.0F, INFINITY}));
  REQUIRE(snes.best_loss() == 5);
  REQUIRE(snes.best()[0].equal(candidates[2][0]));
  REQUIRE((x - 1).dot(candidates[2][0] - 1).item<double>() > 0);
  snes.tell(snes.ask(), std::vector<double>{6, 7, 8, 9});
  REQUIRE(snes.best()[0].equal(candidates[2][0]));
}

TEST_CASE("SNES resumes bit for bit, with its best candidate", "[snes]") {
  const auto x = torch::ones({6});
  optim::SNES first({x}, {.seed = 3});
  take_generations(first, GENERATE(0, 10));
  std::stringstream file;
  torch::save(first, file);
  const auto y = x.clone();
  optim::SNES second({y}, {.sigma = 5});
  torch::load(second, file);
  REQUIRE(second.best_loss() == first.best_loss());
  REQUIRE(second.best().size() == first.best().size());

  take_generations(first, 10);
  take_generations(second, 10);
  REQUIRE(x.equal(y));
  REQUIRE(second.sigma()[0].equal(first.sigma()[0]));
  REQUIRE(second.best()[0].equal(first.best()[0]));
}

TEST_CASE("SNES refuses bad options, and a closure that cannot see the candidates", "[snes]") {
  const auto x = torch::ones({2});
  REQUIRE_THROWS_WITH(optim::SNES({x}, {.sigma = 0}), ContainsSubstring("sigma must be"));
  REQUIRE_THROWS_WITH(optim::SNES({x}, {.population = 1}), ContainsSubstring("at least 2"));
  optim::SNES snes({x});
  const auto* earlier = x.data_ptr<float>();
  REQUIRE_THROWS_WITH(snes.step([&] { return torch::tensor(*earlier); }),
                      ContainsSubstring("the same loss for every candidate"));
  snes.set_sigma({torch::tensor({2.0F, 3.0F})});
  REQUIRE_THROWS_WITH(snes.set_sigma({torch::ones({3})}), ContainsSubstring("has shape [2]"));
  REQUIRE(snes.sigma()[0].equal(torch::tensor({2.0F, 3.0F})));
}

}  // namespace fwdgrad::testing
