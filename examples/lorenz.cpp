// Learns two constants of the Lorenz system from one trajectory, with persistent ES. The system is
// chaotic, so the exact gradient is useless, and only that of a smoothed loss leads anywhere. The
// task is that of Li et al. 2023 (arXiv:2304.12180). Usage: lorenz [SEED]
#include <fwdgrad/fwdgrad.h>

#include <charconv>
#include <cmath>
#include <iostream>
#include <string_view>

namespace {

constexpr int64_t kWindows = 20;
constexpr int64_t kStepsPerWindow = 100;
constexpr int kUpdates = 2000;

/// The state is x, y, z and the number of the window.
fwdgrad::UnrollState start() {
  return {torch::tensor(1.2, torch::kDouble), torch::tensor(1.3, torch::kDouble),
          torch::tensor(1.6, torch::kDouble), torch::zeros({1}, torch::kLong)};
}

/// Moves `state` on by one window of Euler steps, and returns the values that z took.
torch::Tensor simulate(fwdgrad::UnrollState& state, const torch::Tensor& a,
                       const torch::Tensor& r) {
  constexpr double kTick = 0.005;
  constexpr double kB = 8.0 / 3;
  auto [x, y, z] = std::tie(state[0], state[1], state[2]);
  std::vector<torch::Tensor> heights;
  for (int64_t step = 0; step < kStepsPerWindow; ++step) {
    const auto dx = a * (y - x);
    const auto dy = (x * (r - z)) - y;
    const auto dz = (x * y).sub(z, kB);
    x = x.add(dx, kTick);
    y = y.add(dy, kTick);
    z = z.add(dz, kTick);
    heights.push_back(z);
  }
  state[3] += 1;
  return torch::stack(heights);
}

/// Returns z at every step under the true constants: `[windows, steps]`.
torch::Tensor true_heights() {
  auto state = start();
  std::vector<torch::Tensor> windows(kWindows);
  for (auto& heights : windows) {
    heights = simulate(state, torch::tensor(10.0), torch::tensor(28.0));
  }
  return torch::stack(windows);
}

}  // namespace

int main(int argc, char** argv) {
  uint64_t seed = 0;
  const std::string_view text = argc > 1 ? argv[1] : "0";
  const auto [end, error] = std::from_chars(text.begin(), text.end(), seed);
  if (argc > 2 || error != std::errc() || end != text.end()) {
    std::cerr << "Usage: lorenz [SEED], where SEED is a whole number that is not negative.\n";
    return 2;
  }

  const auto truth = true_heights();
  const auto logs = torch::tensor({3.116, 3.7}, torch::kDouble);  // They are ln a and ln r.
  const auto window = [&](fwdgrad::UnrollState state) -> fwdgrad::UnrollResult {
    const auto wanted = truth.index_select(0, state[3]);
    const auto heights = simulate(state, logs[0].exp(), logs[1].exp());
    return {.state = state, .loss = (heights - wanted).square().mean()};
  };

  torch::optim::SGD sgd({logs}, 1e-5);
  fwdgrad::PersistentES es(
      fwdgrad::Estimator(
          {logs}, {.population = 200, .probe = fwdgrad::Antithetic{.sigma = 0.04}, .seed = seed}),
      {.windows = kWindows, .start = start});

  const auto constant = [&](int64_t place) { return std::exp(logs[place].item<double>()); };
  for (int update = 0; update < kUpdates; ++update) {
    sgd.zero_grad();
    const auto estimate = es.backward(window);
    sgd.step();
    if (update % 200 == 0) {
      std::cout << "update " << update << ", loss " << estimate.loss.item<double>() << '\n';
    }
  }
  std::cout << "a = " << constant(0) << ", r = " << constant(1) << '\n';
  return std::abs(constant(0) - 10) < 1.5 && std::abs(constant(1) - 28) < 2 ? 0 : 1;
}
