// Teaches a controller to balance a pole on a cart, through ask and tell. The simulator is plain
// C++, and its score is a count of time steps, which has no useful derivative.
#include <fwdgrad/fwdgrad.h>

#include <cmath>
#include <iostream>
#include <span>

namespace {

constexpr int kEpisode = 1000;

/// Returns for how many steps the pole stays up and the cart on its track. The controller pushes
/// left or right, by the sign of `gains` times the state. Friction is left out.
int steps_balanced(std::span<const double> gains) {
  constexpr double kTick = 0.02;
  double position = 0.5;
  double speed = 0;
  double angle = 0.1;
  double spin = 0;
  int steps = 0;
  for (; steps < kEpisode && std::abs(angle) < 0.4 && std::abs(position) < 2; ++steps) {
    const double lean =
        (gains[0] * position) + (gains[1] * speed) + (gains[2] * angle) + (gains[3] * spin);
    const double push = lean > 0 ? 10 : -10;
    speed += kTick * push;
    spin += kTick * ((9.8 * std::sin(angle)) - (push * std::cos(angle)));
    position += kTick * speed;
    angle += kTick * spin;
  }
  return steps;
}

int score(const torch::Tensor& gains) { return steps_balanced({gains.data_ptr<double>(), 4}); }

}  // namespace

int main() {
  const auto gains = torch::zeros({4}, torch::kDouble);
  torch::optim::SGD sgd({gains}, 0.1);
  fwdgrad::Estimator estimator({gains}, {.population = 16,
                                         .probe = fwdgrad::Antithetic{.sigma = 0.2},
                                         .seed = 7,
                                         .rule = fwdgrad::CentredRanks{}});

  std::cout << "steps balanced at first: " << score(gains) << '\n';
  for (int generation = 0; generation < 50; ++generation) {
    const auto candidates = estimator.ask();
    std::vector<double> losses(candidates.size());
    for (int64_t i = 0; i < candidates.size(); ++i) {
      losses[i] = -score(candidates[i][0]);  // Give NaN for a simulation that fails.
    }
    sgd.zero_grad();
    estimator.tell(candidates, losses);
    sgd.step();
  }
  std::cout << "steps balanced at last: " << score(gains) << '\n';
  return score(gains) == kEpisode ? 0 : 1;
}
