#include <cmath>

#include "joint/bowl.h"

namespace fwdgrad::testing {

TEST_CASE("GLD-Search tries each radius once, and moves to the best", "[joint][gld]") {
  // In 4000 dimensions a move's length is its radius to 1.1%, so 6% is five standard errors.
  const auto x = torch::ones({4000}, at::kDouble);
  optim::GLDSearch gld({x}, {.max_radius = 2, .min_radius = 0.2, .seed = 1});
  const std::vector<double> losses{5, 6, 3, 2, 2, 4};
  std::vector<at::Tensor> tried;
  const auto before = generator_state();
  const auto loss = gld.step([&] {
    tried.push_back(x.clone());
    return torch::tensor(losses.at(tried.size() - 1));
  });
  REQUIRE(tried.size() == 6);
  for (int j = 0; j < 5; ++j) {
    REQUIRE_THAT((tried[j + 1] - 1).norm().item<double>(), WithinRel(std::ldexp(2, -j), 0.06));
  }
  REQUIRE(x.equal(tried[3]));
  REQUIRE(loss.item<double>() == 2);
  REQUIRE(gld.evaluations() == optim::Evaluations{.values = 6});
  REQUIRE(generator_state().equal(before));
}

TEST_CASE("GLD-Fast keeps near its radius, which halves on schedule", "[joint][gld]") {
  // Q = 2 gives the radii 8 R to R / 8, and 4 dimensions a halving every 8 iterations.
  const auto moves_at = [](int iteration, double radius) {
    const auto x = torch::zeros({4}, at::kDouble);
    optim::GLDFast gld({x}, {.radius = radius, .condition_number = 1, .cache_loss = true});
    optim::GLDSearch twin({x}, {.max_radius = 8, .min_radius = 0.125});
    std::vector<at::Tensor> tried;
    const auto flat = [&] {
      tried.push_back(x.clone());
      return torch::ones({});
    };
    descend_for(iteration + 1, gld, flat);
    REQUIRE(gld.evaluations().values == 1 + (7 * (iteration + 1)));
    const auto fast = torch::stack(tried).slice(0, -7);
    descend_for(iteration + 1, twin, flat);
    return (fast.norm() / torch::stack(tried).slice(0, -7).norm()).item<double>();
  };
  REQUIRE(moves_at(7, 1) == 1);
  REQUIRE(moves_at(8, 1) == 0.5);
  REQUIRE(moves_at(16, 8) == 2);
}

TEST_CASE("GLD never rises, converges, and ignores an increasing transform", "[joint][gld]") {
  const Bowl plain;
  const Bowl warped;
  optim::GLDSearch first({plain.x.detach(), plain.y}, {.cache_loss = true, .seed = 3});
  optim::GLDSearch second({warped.x.detach(), warped.y}, {.seed = 3});
  auto last = plain.loss().item<double>();
  for (int i = 0; i < 150; ++i) {
    const double loss = first.descend(plain.objective());
    REQUIRE(loss <= std::exchange(last, loss));
    second.descend([&] { return warped.loss().log(); });
  }
  REQUIRE(last == plain.loss().item<double>());
  REQUIRE(last < 1e-6);
  REQUIRE(warped.z().equal(plain.z()));
  REQUIRE(first.evaluations().values == 1 + (150 * 21));
}

TEST_CASE("GLD measures again when its cached loss may be stale", "[joint][gld]") {
  const auto x = torch::zeros({2});
  double centre = 0;
  const auto loss = [&] { return (x - centre).square().sum(); };
  const bool moved_by_hand = GENERATE(true, false);
  optim::GLDSearch gld(
      {x}, moved_by_hand ? optim::GLDSearchOptions{.cache_loss = true} : optim::GLDSearchOptions{});
  REQUIRE(gld.descend(loss) == 0);
  if (moved_by_hand) {
    x.fill_(3);
  } else {
    centre = 3;
  }
  const double after = gld.descend(loss);
  REQUIRE(after == loss().item<double>());
  REQUIRE(after < 18);
}

TEST_CASE("Failed and throwing trials leave every bit, in any dtype", "[joint][gld]") {
  const auto dtype = GENERATE(at::kHalf, at::kBFloat16, at::kFloat, at::kDouble);
  const double failure = GENERATE(NAN, HUGE_VAL, -HUGE_VAL);
  const auto x = torch::linspace(0.1, 0.9, 6).to(dtype).view({2, 3}).t();
  const auto start = x.clone();
  optim::GLDSearch gld({x}, {.min_radius = 0.25});
  REQUIRE(gld.descend([&] { return torch::tensor(x.equal(start) ? 1 : failure); }) == 1);
  REQUIRE(gld.evaluations().failures == 3);
  REQUIRE(x.equal(start));

  int calls = 0;
  const auto throws_late = [&] {
    return ++calls < 3 ? torch::zeros({}) : throw std::runtime_error("out of memory");
  };
  REQUIRE_THROWS_WITH(gld.descend(throws_late), "out of memory");
  REQUIRE(x.equal(start));
  REQUIRE(gld.iterations() == 1);
}

TEST_CASE("GLD leaves a start that fails, and never overflows", "[joint][gld]") {
  const auto x = torch::zeros({1}, at::kHalf);
  optim::GLDSearch gld({x}, {.max_radius = 1e7});
  descend_for(5, gld, [&] { return 1 / x.abs().to(at::kFloat); });
  REQUIRE(x.isfinite().item<bool>());
  REQUIRE(x.abs().item<double>() > 1e4);
}

TEST_CASE("GLD moves a shared weight once, and a frozen one never", "[joint][gld]") {
  const Bowl bowl;
  const auto frozen = bowl.y.clone();
  const auto graph = bowl.x.square().sum();
  optim::GLDSearch gld({bowl.x, bowl.y, bowl.x});
  descend_for(100, gld, bowl.objective());
  REQUIRE(gld.param_groups().at(0).params().size() == 1);
  REQUIRE(bowl.x.norm().item<double>() < 1e-3);
  REQUIRE(bowl.y.equal(frozen));
  REQUIRE_THROWS_WITH(graph.backward(), ContainsSubstring("inplace operation"));
}

TEST_CASE("Hyperparameters keep their bounds, and move on their scales", "[joint][gld]") {
  double applied = 0;
  const Hyperparameters tuned{{.name = "rate",
                               .value = 1,
                               .low = 1e-9,
                               .high = 10,
                               .scale = Scale::kLog,
                               .apply = [&](double value) { applied = value; }},
                              {.name = "share", .value = 0.5, .low = 0, .high = 1}};
  REQUIRE(applied == 1);
  optim::GLDSearch gld(tuned, {.max_radius = 8});
  descend_for(100, gld, [&] {
    REQUIRE((applied == tuned["rate"] && applied >= 1e-9 && applied <= 10));
    REQUIRE((tuned["share"] >= 0 && tuned["share"] <= 1));
    return torch::tensor(std::pow(std::log(applied / 1e-7), 2) - tuned["share"], at::kDouble);
  });
  REQUIRE(tuned["share"] == 1);
  REQUIRE_THAT(applied, WithinRel(1e-7, 1e-3));

  const Hyperparameters resumed(std::vector<Hyperparameter>{
      {.name = "rate", .value = 2, .low = 1e-9, .high = 10, .scale = Scale::kLog},
      {.name = "share"}});
  optim::GLDSearch second(resumed);
  transfer(gld, second);
  REQUIRE(resumed["rate"] == applied);
  optim::GLDSearch renamed(Hyperparameters{{.name = "rate"}, {.name = "share"}});
  REQUIRE_THROWS_WITH(transfer(gld, renamed), ContainsSubstring("log \"rate\""));
}

TEST_CASE("Saving and loading resumes GLD bit for bit", "[joint][gld]") {
  const Bowl original;
  const Bowl resumed;
  optim::GLDSearch search({original.x}, {.seed = 5});
  optim::GLDFast fast({resumed.x}, {.condition_number = 2});
  SECTION("GLD-Search") {
    optim::GLDSearch second({resumed.x});
    require_exact_resumption(original, search, resumed, second);
  }
  SECTION("GLD-Fast") {
    optim::GLDFast first({original.x}, {.condition_number = 2, .seed = 5});
    require_exact_resumption(original, first, resumed, fast);
  }
  SECTION("Other files are refused") {
    REQUIRE_THROWS_WITH(transfer(search, fast), ContainsSubstring("saved by"));
    optim::GLDSearch smaller({original.y});
    REQUIRE_THROWS_WITH(transfer(search, smaller), ContainsSubstring("shapes"));
  }
}

TEST_CASE("Impossible searches are refused with the rule", "[joint][gld]") {
  const auto x = torch::ones({2});
  REQUIRE_THROWS_WITH(optim::GLDSearch({x}, {.max_radius = 1, .min_radius = 2}),
                      ContainsSubstring("at most max_radius"));
  REQUIRE_THROWS_WITH(optim::GLDSearch({x}, {.min_radius = 0}), ContainsSubstring("positive"));
  REQUIRE_THROWS_WITH(optim::GLDFast({x}, {}), ContainsSubstring("at least 1"));
  REQUIRE_THROWS_WITH(optim::GLDSearch({x.to(at::kLong)}), ContainsSubstring("floating-point"));
  REQUIRE_THROWS_WITH(optim::GLDSearch({torch::ones({0})}), ContainsSubstring("empty"));
  optim::GLDSearch gld({x});
  REQUIRE_THROWS_WITH(gld.step(nullptr), ContainsSubstring("needs a closure"));
  REQUIRE_THROWS_WITH(gld.step([&] { return x * 2; }), ContainsSubstring("must be a scalar"));
  gld.add_param_group(torch::optim::OptimizerParamGroup({torch::ones({1})}));
  REQUIRE_THROWS_WITH(gld.step([&] { return x.sum(); }), ContainsSubstring("after construction"));

  const auto refused = [](const std::vector<Hyperparameter>& list, const char* rule) {
    REQUIRE_THROWS_WITH(Hyperparameters(list), ContainsSubstring(rule));
  };
  refused({{.value = 1}}, "must have a name");
  refused({{.name = "a"}, {.name = "a"}}, "names must differ");
  refused({{.name = "a", .low = 1, .high = 0}}, "at most high");
  refused({{.name = "a", .value = 2, .low = 0, .high = 1}}, "from 0 to 1");
  refused({{.name = "a", .value = NAN}}, "must be finite");
  refused({{.name = "a", .value = 1, .low = 0, .high = 2, .scale = Scale::kLog}},
          "positive bounds");
  const Hyperparameters one{{.name = "a"}};
  REQUIRE_THROWS_WITH(one["b"], ContainsSubstring("none is named"));
}

}  // namespace fwdgrad::testing
