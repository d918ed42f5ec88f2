// The ways to run many candidates at once, against each candidate formed whole.
#include "support/stock_models.h"

namespace fwdgrad::testing {

TEST_CASE("Each row of a batch runs as its own candidate", "[candidates]") {
  torch::manual_seed(0);
  nn::Sequential net(nn::Embedding(7, 4), nn::Linear(4, 6),
                     nn::LayerNorm(nn::LayerNormOptions({6})), nn::Tanh(), nn::Linear(6, 2));
  net->to(at::kDouble);
  const auto tokens = torch::randint(7, {4, 4});
  const auto losses = [&] { return net->forward(tokens.t()).sin().sum(2).sum(0); };
  const Candidates candidates =
      Estimator(*net, {.population = 3, .probe = Antithetic{.sigma = 0.1}, .rank = GENERATE(1, 3)})
          .ask();

  const std::vector<int64_t> members{5, 2, 3, 2};
  at::Tensor rows;
  candidates.by_rows(members, [&] { rows = losses(); });
  for (int64_t row = 0; row < std::ssize(members); ++row) {
    const double whole =
        candidates.evaluate(members[row], [&] { return losses()[row].item<double>(); });
    REQUIRE(std::abs(rows[row].item<double>() - whole) < 1e-12);
  }
  REQUIRE_THROWS_WITH(candidates.by_rows(members, [&] { net->forward(tokens.roll(1, 0)); }),
                      ContainsSubstring("0.weight cannot have a value for each row"));
}

TEST_CASE("Candidates run a window from their own states", "[candidates]") {
  torch::manual_seed(0);
  nn::Linear cell(3, 3);
  cell->to(at::kDouble);
  const Unroll unroll = [&](const UnrollState& state) {
    const auto next = cell(state[0]).tanh();
    return UnrollResult{.state = {next}, .loss = next.square().sum()};
  };
  const Candidates candidates = Estimator(*cell, {.population = 3,
                                                  .probe = probe_number(GENERATE(1, 2)),
                                                  .batched = GENERATE(true, false),
                                                  .chunk_size = GENERATE(0, 2),
                                                  .rank = GENERATE(0, 1)})
                                    .ask();

  const auto states = torch::randn({candidates.size(), 3}, at::kDouble);
  const auto outcome = candidates.run(unroll, {states});
  for (int64_t i = 0; i < candidates.size(); ++i) {
    const auto weights = candidates[i];
    const auto next = weights[0].mv(states[i]).add(weights[1]).tanh();
    REQUIRE(relative_gap(outcome.states[0][i], next) < 1e-12);
    REQUIRE(relative_gap(outcome.losses[i], next.square().sum()) < 1e-12);
  }
  REQUIRE_THROWS_WITH(candidates.run(unroll, {states[0]}), ContainsSubstring("a row for each"));
}

}  // namespace fwdgrad::testing
