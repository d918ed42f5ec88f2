#include <cmath>
#include <sstream>

#include "support/testing.h"

namespace fwdgrad::testing {
namespace {

constexpr int64_t kWindows = 4;

UnrollState at_ones() { return {torch::ones({3}, at::kDouble)}; }

/// s <- A s + theta, with a squared error. So an episode's loss is quadratic in theta.
struct LinearSystem {
  at::Tensor theta = torch::tensor({0.5, -1.0, 0.25}, at::kDouble).requires_grad_();
  at::Tensor a = torch::tensor({{0.5, 0.5, 0.0}, {0.0, 0.5, 0.5}, {0.25, 0.0, 0.5}}, at::kDouble);

  UnrollResult operator()(UnrollState state) const {
    state[0] = a.mv(state[0]) + theta;
    return {.state = state, .loss = (state[0] - 3).square().sum()};
  }

  [[nodiscard]] at::Tensor episode() const {
    UnrollResult sum{.state = at_ones(), .loss = torch::zeros({}, at::kDouble)};
    for (int64_t window = 0; window < kWindows; ++window) {
      const auto [state, loss] = (*this)(sum.state);
      sum = {.state = state, .loss = sum.loss + loss};
    }
    return sum.loss;
  }

  [[nodiscard]] PersistentES es(EstimatorOptions options, UnrollOptions unroll = {}) const {
    options.probe = Antithetic{.sigma = 0.3};
    unroll.windows = kWindows;
    unroll.start = unroll.start ? unroll.start : at_ones;
    return {Estimator({theta}, options), unroll};
  }
};

at::Tensor sum_of_windows(PersistentES& es, const Unroll& unroll, int64_t count = kWindows) {
  auto sum = es.backward(unroll).dense();
  for (int64_t window = 1; window < count; ++window) {
    sum += es.backward(unroll).dense();
  }
  return sum;
}

UnrollVariant any_variant() {
  return GENERATE(UnrollVariant::kNoiseReuse, UnrollVariant::kPersistent,
                  UnrollVariant::kTruncated);
}

}  // namespace

TEST_CASE("Noise reuse sums to ES on the whole episode, also if sigma changes", "[unrolled]") {
  const LinearSystem system;
  const bool scaled = GENERATE(false, true);
  const EstimatorOptions options{
      .population = 5,
      .probe = Antithetic{.sigma = 0.3},
      .noise = scaled ? std::make_shared<ScaledNoise>(std::vector{torch::tensor({1.0, 4.0, 0.5})})
                      : nullptr};
  auto es = system.es(options, {.staggered = false});
  auto sum = sum_of_windows(es, system, 2);
  es.set_sigma(0.07);
  sum += sum_of_windows(es, system, 2);
  const auto whole = Estimator({system.theta}, options).estimate([&] { return system.episode(); });
  REQUIRE(relative_gap(sum, whole.dense()) < 1e-13);
  REQUIRE(relative_gap(system.theta.grad(), sum) < 1e-13);
}

TEST_CASE("The sum over windows is unbiased on a linear system, unless truncated", "[unrolled]") {
  const LinearSystem system;
  const UnrollVariant variant = any_variant();
  const bool staggered = GENERATE(false, true);
  std::vector<at::Tensor> sums;
  for (uint64_t seed = 0; seed < 40; ++seed) {
    // The pairs do not divide evenly among the windows.
    auto es =
        system.es({.population = 501, .seed = seed}, {.variant = variant, .staggered = staggered});
    sum_of_windows(es, system);
    sums.push_back(sum_of_windows(es, system, 1));
    es.set_sigma(0.2);
    sums.back() += sum_of_windows(es, system, kWindows - 1);
  }
  const auto gradient = backprop([&] { return system.episode(); }, {system.theta});
  const auto samples = torch::stack(sums);
  REQUIRE((samples.std(0).max() / std::sqrt(40) < 0.03 * gradient.abs().max()).item<bool>());
  // With 39 degrees of freedom, chance passes 4.5 standard errors once in 17,000 times.
  REQUIRE((worst_z_score(samples, gradient) < 4.5) == (variant != UnrollVariant::kTruncated));
}

TEST_CASE("Batches, chunks, a loop, and ask and tell all give one estimate", "[unrolled]") {
  torch::manual_seed(0);
  nn::LSTMCell cell(2, 3);
  cell->to(at::kDouble);
  const auto inputs = torch::randn({kWindows, 2}, at::kDouble);
  const auto start = [] {
    return UnrollState{torch::zeros({1, 3}, at::kDouble), torch::ones({1, 3}, at::kDouble),
                       torch::zeros({1}, at::kLong)};
  };
  const auto window = [&](UnrollState state) {
    std::tie(state[0], state[1]) =
        cell->forward(inputs.index_select(0, state[2]), std::tuple(state[0], state[1]));
    state[2].add_(1);
    return UnrollResult{.state = state, .loss = state[0].sin().sum()};
  };
  const UnrollOptions unroll{.windows = kWindows, .start = start, .variant = any_variant()};
  const auto es_with = [&](bool batched, int64_t chunk) {
    return PersistentES(Estimator(*cell, {.population = 4,
                                          .probe = Antithetic{.sigma = 0.1},
                                          .batched = batched,
                                          .chunk_size = chunk}),
                        unroll);
  };
  auto looped = es_with(false, 0);
  auto batched = es_with(true, GENERATE(0, 3));
  auto told = es_with(true, 0);

  for (int step = 0; step < 6; ++step) {
    const auto expected = looped.backward(window);
    const auto estimate = batched.backward(window);
    REQUIRE(expected.looped());
    REQUIRE(estimate.loop_reason.empty());
    require_same_estimate(estimate, expected, 1e-12);

    const auto candidates = told.ask();
    const auto states = told.states();
    std::vector<double> losses(candidates.size());
    for (int64_t i = 0; i < candidates.size(); ++i) {
      UnrollState next;
      losses[i] = candidates.evaluate(i, [&] {
        const auto result = window({states[0][i], states[1][i], states[2][i].clone()});
        next = result.state;
        return result.loss.item<double>();
      });
      for (size_t place = 0; place < next.size(); ++place) {
        states[place][i].copy_(next[place]);
      }
    }
    require_same_estimate(told.tell(candidates, losses, states), expected, 1e-12);
  }
}

TEST_CASE("Staggered pairs cover all windows evenly, and a failed pair restarts", "[unrolled]") {
  const auto x = torch::zeros({2});
  PersistentES es(Estimator({x}, {.population = 8, .probe = Antithetic{}}), {.windows = kWindows});
  const auto ages = torch::zeros({16}, at::kLong);
  REQUIRE(es.restarts().all().item<bool>());
  for (int64_t step = 0; step < 3 * kWindows; ++step) {
    ages.add_(1).masked_fill_(es.restarts(), 0);
    REQUIRE((step < kWindows - 1 || ages.bincount().equal(torch::full({kWindows}, 4))));
    es.tell(es.ask(), torch::zeros({16}));
  }

  const auto before = es.ask();
  const auto losses = torch::arange(16.0);
  losses[1] = NAN;
  const auto estimate = es.tell(before, losses);
  REQUIRE(estimate.failures() == 1);
  REQUIRE(estimate.dense().isfinite().all().item<bool>());
  REQUIRE(es.restarts().nonzero().flatten().equal(torch::tensor({0, 1, 12, 13, 14, 15})));
  REQUIRE(es.ask().dense().ne(before.dense()).all(1).equal(es.restarts()));
  es.restart(torch::arange(16) == 5);
  REQUIRE(es.restarts().slice(0, 2, 12).nonzero().flatten().equal(torch::tensor({2, 3})));
}

TEST_CASE("A pair shares its random start, and buffers advance once a window", "[unrolled]") {
  nn::BatchNorm1d norm(2);
  PersistentES es(Estimator(*norm, {.population = 3, .probe = Antithetic{}}),
                  {.windows = kWindows, .start = [] { return UnrollState{torch::randn({5, 2})}; }});
  const auto pairs = es.states()[0].view({3, 2, -1});
  REQUIRE(pairs.select(1, 0).equal(pairs.select(1, 1)));
  REQUIRE_FALSE(pairs[0].equal(pairs[1]));
  REQUIRE(es.states()[0].view_as(pairs).equal(pairs));
  sum_of_windows(es, [&](const UnrollState& state) {
    const auto next = norm->forward(state[0]);
    return UnrollResult{.state = {next}, .loss = next.exp().sum()};
  });
  REQUIRE(norm->num_batches_tracked.item<int64_t>() == kWindows);
}

TEST_CASE("A failed member spoils no buffer, and a padding row gets no gradient", "[unrolled]") {
  nn::Sequential net(nn::Embedding(nn::EmbeddingOptions(3, 2).padding_idx(0)));
  nn::BatchNorm1d norm(2);
  net->push_back(norm);
  PersistentES es(Estimator(*net, {.population = 3, .probe = Antithetic{}}),
                  {.windows = kWindows, .start = [] { return UnrollState{torch::ones({3, 2})}; }});
  const auto states = es.states();
  states[0][0].fill_(NAN);
  {
    const c10::InferenceMode as_in_a_simulator;
    es.tell(es.ask(), torch::full({6}, 1.0), states);
  }
  net->zero_grad();
  const auto sum = sum_of_windows(es, [&](const UnrollState& state) {
    const auto next = norm->forward(state[0] + net->forward(torch::arange(3)));
    return UnrollResult{.state = {next}, .loss = next.exp().sum()};
  });
  REQUIRE(norm->running_var.isfinite().all().item<bool>());
  REQUIRE(sum.eq(0).nonzero().flatten().equal(torch::arange(2)));
}

TEST_CASE("Persistent ES resumes bit for bit, from a file that does not grow", "[unrolled]") {
  const LinearSystem system;
  const UnrollOptions unroll{.variant = any_variant()};
  auto first = system.es({.population = 6, .seed = 1}, unroll);
  const auto saved = [&] {
    std::ostringstream file;
    torch::save(first, file);
    return file.str();
  };
  first.set_sigma(0.5);
  first.backward(system);
  const auto size = saved().size();
  sum_of_windows(first, system, 41);
  first.set_sigma(0.1);
  const auto bytes = saved();
  // The names that LibTorch gives the parts of an archive vary in length.
  REQUIRE(bytes.size() < size * 5 / 4);

  auto second = system.es({.population = 6}, unroll);
  torch::load(second, bytes.data(), bytes.size());
  auto smaller = system.es({.population = 5}, unroll);
  REQUIRE_THROWS_WITH(torch::load(smaller, bytes.data(), bytes.size()),
                      ContainsSubstring("is for 6 pairs"));
  REQUIRE(sum_of_windows(second, system).equal(sum_of_windows(first, system)));
}

TEST_CASE("A window that reads the parameters' memory is run member by member", "[unrolled]") {
  const LinearSystem system;
  auto es = system.es({.population = 2});
  const auto estimate = es.backward([&](UnrollState state) {
    state[0] = system.a.mv(state[0]);
    for (int64_t i = 0; i < 3; ++i) {
      state[0][i] += system.theta.data_ptr<double>()[i];
    }
    return UnrollResult{.state = state, .loss = (state[0] - 3).square().sum()};
  });
  REQUIRE_THAT(estimate.loop_reason, ContainsSubstring("through its memory"));
  require_same_estimate(estimate, system.es({.population = 2}).backward(system), 1e-13);
}

TEST_CASE("Persistent ES refuses misuse, and does not use up the step", "[unrolled]") {
  const LinearSystem system;
  auto es = system.es({.population = 2});
  const auto fails_with = [&](const Unroll& unroll, const char* message) {
    REQUIRE_THROWS_WITH(es.backward(unroll), ContainsSubstring(message));
  };
  const auto returning = [&](const UnrollState& next) {
    return [&, next](const UnrollState& /*state*/) {
      return UnrollResult{.state = next, .loss = system.theta.sum()};
    };
  };
  fails_with(returning({}), "the window gave 0");
  fails_with(returning({torch::ones({1}, at::kDouble)}), "must stay Double of shape [3]");
  fails_with(returning({torch::ones({3})}), "gave Float");
  fails_with([](UnrollState state) { return UnrollResult{.state = state, .loss = state[0].sum()}; },
             "depends on no parameter");
  REQUIRE_THROWS_WITH(es.tell(es.ask(), torch::zeros({4})), ContainsSubstring("tell gave 0"));
  REQUIRE_THROWS_WITH(es.tell(system.es({.population = 2}).ask(), torch::zeros({4}), es.states()),
                      ContainsSubstring("another estimator"));
  require_same_estimate(es.backward(system), system.es({.population = 2}).backward(system), 1e-15);

  auto learned = system.es({}, {.start = [&] { return UnrollState{system.theta.exp()}; }});
  REQUIRE_THROWS_WITH(learned.backward(system), ContainsSubstring("start is not perturbed"));
  REQUIRE_THROWS_WITH(system.es({.noise = std::make_shared<SNESNoise>()}),
                      ContainsSubstring("standard noise or ScaledNoise"));
  const auto made_with = [&](Probe probe, int64_t windows) {
    return PersistentES(Estimator({system.theta}, {.probe = probe}), {.windows = windows});
  };
  REQUIRE_THROWS_WITH(made_with(Dual{}, 2), ContainsSubstring("pairs"));
  REQUIRE_THROWS_WITH(made_with(Antithetic{}, 0), ContainsSubstring("at least 1"));
  REQUIRE_THROWS_WITH(made_with(Antithetic{}, UnrollOptions::kEndless),
                      ContainsSubstring("for ever"));
}

}  // namespace fwdgrad::testing
