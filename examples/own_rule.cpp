// A rule of your own: ES on standardised losses. Each perturbed loss is replaced by its distance
// from their mean, in standard deviations, so one learning rate suits a loss of any size.
#include <fwdgrad/fwdgrad.h>

#include <iostream>

namespace {

class StandardisedLosses : public fwdgrad::CoefficientRule {
 public:
  [[nodiscard]] torch::Tensor coefficients(const fwdgrad::Readings& readings) const override {
    // The last two dimensions count a member's losses and the members. A loss that is not finite is
    // left out of the statistics. Its member's coefficient is then NaN, which counts as zero.
    const auto losses = readings.losses().where(readings.losses().isfinite(), NAN);
    const auto centred = losses - losses.nanmean({-2, -1}, /*keepdim=*/true);
    const auto spread = centred.square().nanmean({-2, -1}, /*keepdim=*/true).sqrt();
    return readings.slopes_of(centred / spread) / losses.size(-1);
  }

  [[nodiscard]] fwdgrad::RuleTraits traits() const override { return {.min_losses = 2}; }
};

/// Returns how far from the minimum ES ends, on a bowl whose loss is multiplied by `size`.
double distance_left(double size) {
  const auto x = torch::ones(20, torch::kDouble);
  fwdgrad::Estimator estimator(
      {x},
      {.population = 16, .probe = fwdgrad::Antithetic{.sigma = 0.1}, .rule = StandardisedLosses{}});
  torch::optim::SGD sgd({x}, 0.002);
  for (int step = 0; step < 400; ++step) {
    sgd.zero_grad();
    estimator.backward([&] { return size * x.square().sum(); });
    sgd.step();
  }
  return x.norm().item<double>();
}

}  // namespace

int main() {
  bool arrived = true;
  for (const double size : {1e-6, 1.0, 1e6}) {
    const double distance = distance_left(size);
    std::cout << "With the loss times " << size << ", the distance fell from 4.47 to " << distance
              << ".\n";
    arrived &= distance < 0.1;
  }
  return arrived ? 0 : 1;
}
