#include <stdexcept>

#include "support/guesses.h"
#include "support/stock_models.h"

namespace fwdgrad::testing {

TEST_CASE("Batched FG matches backprop on stock modules", "[general]") {
  const auto name = GENERATE(from_range(kStockModels));
  // float32 takes other kernels, such as oneDNN's.
  const auto dtype = GENERATE(at::kDouble, at::kFloat);
  CAPTURE(name, dtype);
  const auto model = stock_model(name, dtype);
  Estimator estimator(*model.module, {.population = 3});
  const auto slopes =
      estimator.directions()->project(backprop(model.loss(), model.module->parameters()));

  const auto estimate = estimator.estimate(model.loss());
  REQUIRE(estimate.loop_reason.empty());
  REQUIRE(relative_gap(estimate.slopes, slopes) < (dtype == at::kDouble ? 1e-10 : 1e-4));
  REQUIRE(at::globalContext().userEnabledMkldnn());
  REQUIRE(at::globalContext().userEnabledFlashSDP());
}

TEST_CASE("A batched pass gives what a loop over the members gives", "[general]") {
  const auto name = GENERATE(from_range(kStockModels));
  const int probe = GENERATE(range(0, 4));
  CAPTURE(name, probe);
  const auto model = stock_model(name);
  const auto estimate = [&](bool batched) {
    return Estimator(*model.module,
                     {.population = 3, .probe = probe_number(probe), .batched = batched})
        .estimate(model.loss());
  };
  const auto batched = estimate(true);
  const auto looped = estimate(false);
  CAPTURE(batched.loop_reason);
  REQUIRE_FALSE(batched.looped());
  REQUIRE(looped.looped());
  require_same_estimate(batched, looped, 1e-10);
}

TEST_CASE("The slope of a sum of squares is 12 without gradients, and never a silent 0",
          "[general]") {
  const auto x = torch::tensor({1.0, 2.0, 3.0}, at::kDouble);
  const auto slope = [&] {
    const EstimatorOptions options{.guess = fixed_guess(torch::ones_like(x)),
                                   .guess_use = AlongGuess{}};
    return Estimator({x}, options).estimate([&] { return x.square().sum(); }).guess_slope;
  };
  const at::NoGradGuard no_gradients;
  REQUIRE_THAT(slope().item<double>(), WithinRel(12, 1e-14));
  const c10::InferenceMode inference;
  REQUIRE_THROWS_WITH(slope(), ContainsSubstring("InferenceMode"));
}

TEST_CASE("Running statistics advance as in one forward pass", "[general]") {
  const EstimatorOptions options{.population = 5,
                                 .probe = probe_number(GENERATE(0, 1, 2)),
                                 .batched = GENERATE(true, false),
                                 .chunk_size = 2};
  const auto plain = stock_model("norms");
  plain.output();
  const auto model = stock_model("norms");
  const bool from_module = GENERATE(true, false);
  (from_module ? Estimator(*model.module, options) : Estimator(model.module->parameters(), options))
      .estimate(model.loss());

  const auto expected = plain.module->named_buffers();
  for (const auto& buffer : model.module->named_buffers()) {
    CAPTURE(buffer.key());
    if (from_module || !buffer.key().ends_with("num_batches_tracked")) {
      REQUIRE(buffer->equal(expected[buffer.key()]));
    }
  }
}

TEST_CASE("All members share one dropout mask, and the next step has another", "[general]") {
  const auto x = torch::ones({64}, at::kDouble);
  Estimator estimator({x}, {.population = 64,
                            .probe = probe_number(GENERATE(0, 1)),
                            .distribution = Distribution::kOrthogonal,
                            .batched = GENERATE(true, false),
                            .chunk_size = 10});
  const auto loss = [&] { return torch::dropout(x, 0.5, /*train=*/true).sum(); };
  torch::manual_seed(4);
  const auto first_mask = torch::dropout(x, 0.5, /*train=*/true);
  const auto second_mask = torch::dropout(x, 0.5, /*train=*/true);

  // The loss is linear and the frame is full, so the estimate is the mask itself.
  torch::manual_seed(4);
  REQUIRE(relative_gap(estimator.estimate(loss).dense(), first_mask) < 1e-10);
  REQUIRE(relative_gap(estimator.estimate(loss).dense(), second_mask) < 1e-10);
}

TEST_CASE("A loss that cannot be batched is looped, and says so", "[general]") {
  const auto x = torch::linspace(1, 2, 3, at::kDouble);
  const auto estimate = [&](const Objective& loss) {
    return Estimator({x}, {.population = 4, .probe = Antithetic{}}).estimate(loss);
  };
  const auto expected = estimate([&] { return x[1].square(); });
  const auto by_item =
      estimate([&] { return torch::tensor(x[1].item<double>(), at::kDouble).square(); });
  const auto by_pointer =
      estimate([&] { return torch::tensor(x.data_ptr<double>()[1], at::kDouble).square(); });

  REQUIRE(by_item.looped());
  REQUIRE(by_pointer.looped());
  require_same_estimate(by_item, expected, 1e-12);
  require_same_estimate(by_pointer, expected, 1e-12);
}

TEST_CASE("FG names an operator with no forward rule, and ES takes it", "[general]") {
  const auto x = torch::linspace(1, 2, 4, at::kDouble).view({2, 2}).clone();
  const auto loss = [&] { return torch::cdist(x, x + 1, 3).sum(); };
  Estimator estimator({x}, {.population = 2});
  REQUIRE_THROWS_WITH(estimator.estimate(loss),
                      ContainsSubstring("cdist") && ContainsSubstring("fwdgrad::Antithetic"));
  REQUIRE(estimator.estimate([&] { return x.sum(); }).failures() == 0);
  REQUIRE(Estimator({x}, {.probe = Antithetic{}}).estimate(loss).failures() == 0);
}

TEST_CASE("A view of a parameter made outside the closure is refused", "[general]") {
  const auto weight = torch::ones({2, 2}, at::requires_grad());
  const auto transposed = weight.t();
  Estimator estimator({weight}, {.probe = probe_number(GENERATE(0, 1))});
  REQUIRE_THROWS_WITH(estimator.estimate([&] { return weight.mm(transposed).sum(); }),
                      ContainsSubstring("outside the closure"));
  REQUIRE_FALSE(estimator.estimate([&] { return weight.mm(weight.t()).sum(); }).looped());
}

TEST_CASE("Weights keep their bits and their memory when the loss throws", "[general]") {
  const auto x = torch::linspace(0.1, 0.9, 5);
  const auto before = x.clone();
  const void* memory = x.data_ptr();
  Estimator estimator({x}, {.population = 4,
                            .probe = probe_number(GENERATE(0, 1)),
                            .batched = GENERATE(true, false),
                            .chunk_size = 1});
  int calls = 0;
  const auto loss = [&] { return ++calls == 3 ? throw std::runtime_error("halfway") : x.sum(); };
  REQUIRE_THROWS_WITH(estimator.estimate(loss), "halfway");
  REQUIRE(x.equal(before));
  REQUIRE(x.data_ptr() == memory);
  REQUIRE(estimator.estimate(loss).failures() == 0);
}

}  // namespace fwdgrad::testing
