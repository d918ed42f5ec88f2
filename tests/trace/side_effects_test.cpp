#include <torch/script.h>

#include <random>

#include "support/awkward_models.h"

namespace fwdgrad::testing {
namespace {

const Antithetic kSmallStep{.sigma = 1e-6};

at::Tensor one_weight() { return torch::ones({}, at::dtype(at::kDouble).requires_grad(true)); }

/// With a direction of +1 or -1, the estimate in one weight is its slope.
EstimatorOptions signs(const Probe& probe, bool batched = true, int64_t population = 2) {
  return {.population = population,
          .probe = probe,
          .distribution = Distribution::kRademacher,
          .batched = batched};
}

double slope_of(const Estimate& estimate) { return estimate.dense().item<double>(); }

}  // namespace

TEST_CASE("Awkward models have backprop's slopes and state on every path", "[effects]") {
  const auto model = GENERATE(from_range(awkward_model_names()));
  const auto path = GENERATE(from_range(awkward_paths()));
  CAPTURE(model, path);
  require_like_backprop(model, path);
}

TEST_CASE("State that is updated in place does not stop batching", "[effects]") {
  const std::string name = GENERATE("a buffer read after its update", "an input changed in place",
                                    "a generator of its own", "weights clamped",
                                    "dropout, transposed", "an embedding with padding");
  CAPTURE(name);
  AwkwardModel model(name, at::kCPU);
  Estimator estimator(model, {.population = 2, .probe = probe_number(GENERATE(0, 1))});
  REQUIRE(estimator.estimate([&] { return model.loss(); }).loop_reason.empty());
}

TEST_CASE("A step that throws leaves state, weights and generators as they were", "[effects]") {
  const std::string name = GENERATE("a buffer updated through data()", "weights clamped",
                                    "a generator of its own", "a cache that grows in place");
  const int failing_call = GENERATE(1, 2, 4);
  CAPTURE(name, failing_call);
  const auto state_after = [&](bool step) {
    torch::manual_seed(1);
    AwkwardModel model(name, at::kCPU);
    int calls = 0;
    const auto loss = [&] {
      const auto value = model.loss() + torch::rand({});
      return ++calls >= failing_call ? throw std::runtime_error("halfway") : value;
    };
    if (step) {
      REQUIRE_THROWS_WITH(Estimator(model, signs(kSmallStep)).estimate(loss), "halfway");
    }
    return model.state();
  };
  REQUIRE(state_after(true).equal(state_after(false)));
}

TEST_CASE("State that the closure assigns is refused, unless it runs only once", "[effects]") {
  const auto w = one_weight();
  at::Tensor state = torch::ones({}, at::kDouble);
  const auto loss = [&] { return (state = state.detach() * w + 1).sum(); };
  REQUIRE(slope_of(Estimator({w}, signs(Dual{}, true, 1)).estimate(loss)) == 1);
  REQUIRE(state.item<double>() == 2);

  auto options = signs(GENERATE(Probe(Dual{}), Probe(kSmallStep)), GENERATE(true, false));
  REQUIRE_THROWS_WITH(Estimator({w}, options).estimate(loss),
                      ContainsSubstring("assigned in an earlier call"));
  const auto candidates = Estimator({w}, signs(kSmallStep, true, 1)).ask();
  const auto number = [&] { return loss().item<double>(); };
  candidates.evaluate(0, number);
  REQUIRE_THROWS_WITH(candidates.evaluate(1, number), ContainsSubstring("in an earlier call"));

  options.accept_noisy_loss = true;
  options.batched = false;
  REQUIRE(Estimator({w}, options).estimate(loss).failures() == 0);
}

TEST_CASE("A TorchScript module's attributes advance once", "[effects]") {
  torch::jit::Module module("Counter");
  module.register_parameter("w", one_weight(), /*is_buffer=*/false);
  module.register_buffer("state", torch::ones({}, at::kDouble));
  module.register_attribute("calls", c10::IntType::get(), 0);
  module.register_attribute("counts", c10::ListType::ofInts(), c10::List<int64_t>({0}));
  module.define(R"(
    def forward(self):
        self.calls += 1
        self.counts[0] += 1
        result = self.w * self.state * self.calls * self.calls / self.counts[0]
        self.state = result.detach() + 1
        return result
  )");
  Estimator estimator(module,
                      signs(GENERATE(Probe(Dual{}), Probe(kSmallStep)), GENERATE(true, false)));
  const auto loss = [&] { return module.forward({}).toTensor(); };
  REQUIRE_THAT(slope_of(estimator.estimate(loss)), WithinRel(1, 1e-8));
  REQUIRE_THAT(slope_of(estimator.estimate(loss)), WithinRel(4, 1e-8));
  REQUIRE(module.attr("calls").toInt() == 2);
  REQUIRE(module.attr("state").toTensor().item<double>() == 5);
}

TEST_CASE("A noisy loss is refused only where the noise swamps the slopes", "[effects]") {
  const auto w = one_weight();
  const bool drifts = GENERATE(true, false);
  std::mt19937 engine(1);  // NOLINT(bugprone-random-generator-seed): the test must repeat.
  double calls = 0;
  const auto loss = [&] {
    return w + (1e-4 * (drifts ? ++calls : std::normal_distribution()(engine)));
  };
  const bool batched = GENERATE(true, false);
  CAPTURE(drifts, batched);
  auto options = signs(kSmallStep, batched, 8);
  Estimator refused({w}, options);
  REQUIRE_THROWS_WITH(refused.backward(loss), ContainsSubstring("accept_noisy_loss"));
  REQUIRE(refused.step() == 0);
  REQUIRE_FALSE(w.grad().defined());
  REQUIRE_THROWS_WITH(optim::LeanES({w}, 0.1, signs(kSmallStep)).step(loss),
                      ContainsSubstring("does not repeat"));

  options.accept_noisy_loss = true;
  REQUIRE(Estimator({w}, options).estimate(loss).failures() == 0);
  REQUIRE(slope_of(Estimator({w}, signs(Dual{}, batched)).estimate(loss)) == 1);
  const auto wide = Estimator({w}, signs(Antithetic{.sigma = 0.1}, batched, 8)).estimate(loss);
  REQUIRE_THAT(slope_of(wide), WithinRel(1, 0.01));
}

TEST_CASE("Only the first step of ES pays for the audit, and the check that the loss repeats",
          "[effects]") {
  const auto w = one_weight();
  Estimator estimator({w}, signs(kSmallStep, /*batched=*/false, 3));
  int calls = 0;
  const auto loss = [&] { return ++calls, w * 2; };
  estimator.estimate(loss);
  REQUIRE(calls == 9);
  estimator.estimate(loss);
  REQUIRE(calls == 15);
}

TEST_CASE("Batched ES refuses a closure that collects its tensors", "[effects]") {
  const auto w = one_weight();
  std::vector<at::Tensor> history;
  at::Tensor total = torch::zeros({}, at::kDouble);
  const bool adds_up = GENERATE(true, false);
  const auto loss = [&] {
    adds_up ? void(total = total + w) : history.push_back(w * 3);
    return w * 2;
  };
  REQUIRE_THROWS_WITH(Estimator({w}, signs(kSmallStep)).estimate(loss),
                      ContainsSubstring("keeps a tensor from each of its calls"));
}

TEST_CASE("A loss that changes a weight after reading it is looped", "[effects]") {
  const auto w = one_weight();
  const auto loss = [&] {
    auto value = w.square();
    w.data().mul_(2);
    return value;
  };
  REQUIRE_THROWS_WITH(optim::LeanES({w}, 0.1).step(loss), ContainsSubstring("after it has read"));
  const auto estimate = Estimator({w}, signs(probe_number(GENERATE(0, 1)))).estimate(loss);
  REQUIRE_THAT(estimate.loop_reason, ContainsSubstring("after it has read"));
  REQUIRE_THAT(slope_of(estimate), WithinRel(2, 1e-12));
  REQUIRE(w.item<double>() == 2);
}

TEST_CASE("A write to a weight that was stopped, and never comes again, is reported", "[effects]") {
  const auto w = one_weight();
  int calls = 0;
  const auto loss = [&] { return calls++ == 0 ? w.data().fill_(3) * w : w * 3; };
  REQUIRE_THROWS_WITH(Estimator({w}).estimate(loss), ContainsSubstring("was not made"));
}

TEST_CASE("The simulated backend advances state once", "[effects]") {
  const auto w = one_weight();
  const auto count = torch::zeros({}, at::kDouble);
  Estimator({w}, {.backend = Backend::kSimulated}).estimate([&] { return w * count.add_(1); });
  REQUIRE(count.item<double>() == 1);
}

TEST_CASE("Assigned state is noticed when only the last pass meets it", "[effects]") {
  const auto w = one_weight();
  const auto count = torch::zeros({}, at::kDouble);
  auto state = count.clone();
  REQUIRE_THROWS_WITH(
      Estimator({w}).estimate([&] { return w * count.add_(1) * (state = state + 1); }),
      ContainsSubstring("assigned in an earlier call"));
}

TEST_CASE("What FG hands out is an ordinary tensor", "[effects]") {
  const auto w = one_weight();
  at::Tensor kept;
  Estimator({w}, {.population = GENERATE(1, 3)}).estimate([&] { return kept = w * 2; });
  REQUIRE(*kept.data_ptr<double>() == 2);
}

TEST_CASE("Candidates of a TorchScript module share one dropout mask", "[effects]") {
  torch::jit::Module module("Dropping");
  module.register_parameter("w", torch::ones({6, 5}, at::requires_grad()), /*is_buffer=*/false);
  module.define(R"(
    def forward(self):
        return torch.dropout((self.w * 2).t(), 0.5, True).sin().sum()
  )");
  const auto candidates = Estimator(module, signs(kSmallStep, true, 3)).ask();
  const auto loss = [&] { return module.forward({}).toTensor().item<double>(); };
  const double first = candidates.evaluate(0, loss);
  for (int64_t i = 1; i < candidates.size(); ++i) {
    REQUIRE_THAT(candidates.evaluate(i, loss), WithinAbs(first, 1e-3));
  }
}

TEST_CASE("ES sees through data() on every path, and FG on none", "[effects]") {
  const auto w = one_weight();
  const auto made_before = w.detach();
  const auto loss = [&] { return w + (2 * w.data()) + (4 * made_before); };
  const bool batched = GENERATE(true, false);
  REQUIRE(slope_of(Estimator({w}, signs(Dual{}, batched)).estimate(loss)) == 1);
  REQUIRE_THAT(slope_of(Estimator({w}, signs(kSmallStep, batched)).estimate(loss)),
               WithinRel(3, 1e-8));
  const auto lean = optim::LeanES({w}, 0, signs(kSmallStep)).descend(loss);
  REQUIRE_THAT(lean.slopes[0].abs().item<double>(), WithinRel(3, 1e-8));
}

TEST_CASE("Every path refuses a view from outside the closure, by name", "[effects]") {
  nn::Linear layer(2, 2);
  const auto decoder = layer->weight.t();
  const auto x = torch::ones({1, 2});
  const auto loss = [&] { return layer(x).mm(decoder).sum(); };
  const auto refusal = ContainsSubstring("view of weight that was made outside");
  Estimator looped(*layer, signs(kSmallStep, /*batched=*/false));
  REQUIRE_THROWS_WITH(looped.estimate(loss), refusal);
  REQUIRE_THROWS_WITH(looped.ask().evaluate(0, [&] { return loss().item<double>(); }), refusal);
  REQUIRE_THROWS_WITH(Estimator(*layer, {.perturb = Perturb::kActivations}).estimate(loss),
                      refusal);
  REQUIRE_THROWS_WITH(optim::LeanES(*layer, 0.1).step(loss), refusal);

  // Here LibTorch itself gives the view a tangent.
  Estimator fg(*layer, signs(Dual{}, /*batched=*/false));
  const auto expected = fg.directions()->project(backprop(loss, layer->parameters()));
  REQUIRE(relative_gap(fg.estimate(loss).slopes, expected) < 1e-5);
}

TEST_CASE("A padding row never moves, unless the loss also reads it another way", "[effects]") {
  const auto table = torch::ones({3, 2}, at::dtype(at::kDouble).requires_grad(true));
  const bool tied = GENERATE(true, false);
  const auto loss = [&] {
    const auto rows = torch::embedding(table, torch::tensor({0, 1, 2}), /*padding_idx=*/1);
    return (tied ? rows.mm(table.t()) : rows).sum();
  };
  const auto estimate = Estimator({table}, {.probe = probe_number(GENERATE(0, 1))}).estimate(loss);
  REQUIRE(estimate.gradients[0].count_nonzero().item<int>() == (tied ? 6 : 4));
  optim::LeanES({table}, 0.1).step(loss);
  REQUIRE(table[1].eq(1).all().item<bool>() == !tied);
  REQUIRE(table[0].ne(1).all().item<bool>());
}

TEST_CASE("Memory that the closure lent to from_blob is not written afterwards", "[effects]") {
  const auto w = one_weight();
  std::vector<double> scratch(1);
  const auto loss = [&] {
    scratch[0] = 1;
    auto value = w * torch::from_blob(scratch.data(), {}, at::kDouble).unsqueeze_(0).mul_(2);
    scratch[0] = -1;  // As if it had been freed, and were now another's.
    return value;
  };
  const auto estimate = Estimator({w}, signs(kSmallStep, GENERATE(true, false))).estimate(loss);
  REQUIRE_THAT(slope_of(estimate), WithinRel(2, 1e-8));
  REQUIRE(scratch[0] == -1);
}

TEST_CASE("A closure may differentiate something itself", "[effects]") {
  const auto w = one_weight();
  const auto x = torch::full({}, 3, at::dtype(at::kDouble).requires_grad(true));
  const auto loss = [&] {
    const at::AutoGradMode with_graph(true);
    return torch::autograd::grad({w * x.square()}, {x}).front();
  };
  const auto estimate = Estimator({w}, signs(kSmallStep, GENERATE(true, false))).estimate(loss);
  REQUIRE_THAT(slope_of(estimate), WithinRel(6, 1e-8));
  const auto lean = optim::LeanES({w}, 0, signs(kSmallStep)).descend(loss);
  REQUIRE_THAT(lean.slopes[0].abs().item<double>(), WithinRel(6, 1e-8));
  REQUIRE_THROWS_WITH(Estimator({w}).estimate([&] { return (w * 2).backward(), w * 2; }),
                      ContainsSubstring("not call backward"));
}

TEST_CASE("A candidate's evaluation may keep records in tensors", "[effects]") {
  const auto w = one_weight();
  const auto candidates = Estimator({w}, signs(Antithetic{.sigma = 0.5})).ask();
  const auto seen = torch::zeros({4}, at::kDouble);
  for (int64_t i = 0; i < 4; ++i) {
    candidates.evaluate(i, [&] { return seen[i].copy_(w).item<double>(); });
  }
  REQUIRE(seen.equal(candidates.dense().flatten()));
}

}  // namespace fwdgrad::testing
