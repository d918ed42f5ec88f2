// Trains a policy on a reward with no gradient, with a member of ES in each row of one batch. A
// cart must be parked by a motor that can only push left or right at full power.
#include <fwdgrad/fwdgrad.h>

#include <iostream>
#include <numeric>

namespace {

constexpr int64_t kPairs = 64;
constexpr int kTicks = 40;

/// Returns for each cart, from its place in `starts`, the share of the time that it spends parked.
torch::Tensor play(torch::nn::Sequential& policy, const torch::Tensor& starts) {
  auto place = starts;
  auto speed = torch::zeros_like(starts);
  auto parked = torch::zeros_like(starts);
  for (int tick = 0; tick < kTicks; ++tick) {
    speed = speed + 0.2 * policy->forward(torch::cat({place, speed}, 1)).sign();
    place = place + 0.1 * speed;
    parked = parked + place.abs().lt(0.2);
  }
  return parked.squeeze(1) / kTicks;
}

}  // namespace

int main() {
  namespace nn = torch::nn;
  torch::manual_seed(0);
  nn::Sequential policy(nn::Linear(2, 32), nn::Tanh(), nn::Linear(32, 1));
  fwdgrad::optim::LeanES es(*policy, 0.01,
                            {.population = kPairs,
                             .probe = fwdgrad::Antithetic{.sigma = 0.1},
                             .rule = fwdgrad::StandardisedLosses{},
                             .rank = 1});
  std::vector<int64_t> members(2 * kPairs);
  std::iota(members.begin(), members.end(), 0);

  const auto score = [&] {
    const auto reward =
        play(policy, torch::linspace(-1, 1, 100).unsqueeze(1)).mean().item<double>();
    std::cout << "parked for " << 100 * reward << "% of the time\n";
    return reward;
  };
  const double first = score();
  for (int step = 0; step < 100; ++step) {
    // Both members of a pair start from one place.
    const auto starts = torch::empty({kPairs, 1}).uniform_(-1, 1).repeat_interleave(2, 0);
    const auto candidates = es.ask();
    torch::Tensor rewards;
    candidates.by_rows(members, [&] { rewards = play(policy, starts); });
    es.tell(candidates, -rewards);
  }
  return score() > first + 0.4 ? 0 : 1;
}
