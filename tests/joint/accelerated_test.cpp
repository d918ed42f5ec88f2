#include <cmath>

#include "joint/bowl.h"

namespace fwdgrad::testing {
namespace {

using Ajd = optim::AcceleratedJointDescent;

constexpr optim::AcceleratedJointDescentOptions kForBowl{
    .strong_convexity = 1, .smoothness = 4, .variance_bound = optim::VarianceBound::kTight};

}  // namespace

TEST_CASE("AJD follows its recurrence", "[joint][ajd]") {
  const Bowl bowl;
  auto options = kForBowl;
  options.train_probability = 0.4;
  options.smoothing = 0.01;
  Ajd ajd({bowl.x}, {bowl.y}, options);
  const double rho = 4 / 0.6;
  const double a = 1 / (2 * rho);
  auto z = bowl.z();
  auto v = z;
  for (int i = 0; i < 30; ++i) {
    std::vector<at::Tensor> points;
    std::vector<double> losses;
    const double loss = ajd.descend([&] {
      points.push_back(bowl.z());
      losses.push_back(bowl.loss().item<double>());
      return bowl.loss();
    });
    const auto w = (z + (a * v)) / (1 + a);
    REQUIRE(relative_gap(points.at(0), w) < 1e-10);
    REQUIRE(loss == losses.at(0));
    auto g = bowl.curvatures * w / 0.4;
    g.slice(0, 3).zero_();
    if (points.size() == 2) {
      const auto u = (points[1] - points[0]) / 0.01;
      REQUIRE(u.slice(0, 0, 3).count_nonzero().item<int64_t>() == 0);
      g = (losses[1] - losses[0]) / 0.01 * u / 0.6;
    }
    z = w - (g / (rho * 4));
    v = ((1 - a) * v) + (a * w) - (a * g);
    REQUIRE(relative_gap(bowl.z(), z) < 1e-10);
  }
  const auto point = ajd.momentum_point();
  REQUIRE(relative_gap(at::tensor(std::vector(point.begin(), point.end())), v) < 1e-10);
  const auto& counts = ajd.evaluations();
  REQUIRE((counts.gradients > 0 && counts.values > 0));
  REQUIRE(counts.gradients + (counts.values / 2) == 30);
}

TEST_CASE("AJD's variance constants are the safe and the tight one", "[joint][ajd]") {
  const auto constant = [](optim::VarianceBound bound, double p) {
    return Ajd({torch::ones({3})}, {torch::ones({10})},
               {.strong_convexity = 1,
                .smoothness = 1,
                .variance_bound = bound,
                .train_probability = p})
        .variance_constant();
  };
  REQUIRE(constant(optim::VarianceBound::kSafe, 0.5) == 8 * 14);
  REQUIRE(constant(optim::VarianceBound::kTight, 0.5) == 2 * 12);
  REQUIRE_THAT(constant(optim::VarianceBound::kTight, 1.0 / 13), WithinRel(13, 1e-14));
  REQUIRE(constant(optim::VarianceBound::kTight, 0.01) == 100);
}

TEST_CASE("AJD converges without backprop, within its bounds", "[joint][ajd]") {
  const auto x = torch::ones({3}, at::kDouble);
  const Hyperparameters tuned{{.name = "centre", .value = 0, .low = 0, .high = 0.51}};
  Estimator estimator({x}, {.population = 3, .distribution = Distribution::kOrthogonal});
  Ajd ajd({x}, tuned, kForBowl, estimator);
  descend_for(300, ajd, [&] {
    REQUIRE((tuned["centre"] >= 0 && tuned["centre"] <= 0.51));
    return x.square().sum() + std::pow(tuned["centre"] - 0.5, 2);
  });
  REQUIRE(x.norm().item<double>() < 1e-6);
  REQUIRE_THAT(tuned["centre"], WithinAbs(0.5, 1e-3));
}

TEST_CASE("A failure or an exception leaves AJD's iterate", "[joint][ajd]") {
  const Bowl bowl;
  Ajd ajd({bowl.x}, {bowl.y}, kForBowl);
  descend_for(5, ajd, bowl.objective());
  const auto z = bowl.z();
  REQUIRE_THROWS_WITH(ajd.descend([]() -> at::Tensor { throw std::runtime_error("no"); }), "no");
  REQUIRE(bowl.z().equal(z));
  REQUIRE_FALSE(ajd.momentum_point().empty());

  // Finite only where each iteration starts, and with no finite gradient there.
  for (int i = 0; i < 10; ++i) {
    const auto cusp = [&] {
      return (bowl.x - bowl.x.detach()).sqrt().sum() + (bowl.z().equal(z) ? 0 : NAN);
    };
    REQUIRE(ajd.descend(cusp) == HUGE_VAL);
    REQUIRE(bowl.z().equal(z));
  }
  REQUIRE(ajd.evaluations().failures >= 10);
  descend_for(300, ajd, bowl.objective());
  REQUIRE(bowl.loss().item<double>() < 1e-6);
}

TEST_CASE("Saving and loading resumes AJD bit for bit", "[joint][ajd]") {
  const Bowl original;
  const Bowl resumed;
  auto seeded = kForBowl;
  seeded.seed = 6;
  Ajd first({original.x}, {original.y}, seeded);
  Ajd second({resumed.x}, {resumed.y}, kForBowl);
  descend_for(3, second, resumed.objective());
  transfer(first, second);
  REQUIRE(second.momentum_point().empty());
  require_exact_resumption(original, first, resumed, second);
}

TEST_CASE("Impossible settings of AJD are refused with the rule", "[joint][ajd]") {
  const auto refused = [](const optim::AcceleratedJointDescentOptions& options, const char* rule) {
    REQUIRE_THROWS_WITH(Ajd({torch::ones({1})}, {torch::ones({1})}, options),
                        ContainsSubstring(rule));
  };
  refused({}, "strong_convexity must be finite and positive");
  refused({.strong_convexity = 2, .smoothness = 1}, "at most smoothness");
  refused({.strong_convexity = 1, .smoothness = 1, .variance_constant = 0.5}, "at least 1");
  refused({.strong_convexity = 1, .smoothness = 1, .train_probability = 1}, "below 1");
  refused({.strong_convexity = 1, .smoothness = 1, .smoothing = 1e-9}, "epsilon");
}

}  // namespace fwdgrad::testing
