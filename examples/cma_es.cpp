// A whole method of your own: CMA-ES with positive weights (Hansen 2016, arXiv:1604.00772, whose
// equation numbers these are). A noise learns the covariance and the step size, a rule weighs the
// better half of the candidates, and SGD at a rate of 1 moves the mean. Usage: cma_es [SEED]
#include <fwdgrad/fwdgrad.h>

#include <iostream>

namespace {

/// Minus the recombination weights (Eq. 49), so that a step against the estimate is Eq. 42.
class Recombination : public fwdgrad::CoefficientRule {
 public:
  [[nodiscard]] torch::Tensor coefficients(const fwdgrad::Readings& readings) const override {
    const auto losses = readings.losses()[0];
    const auto ranks = losses.argsort().argsort().to(losses.dtype()) + 1;  // NaN ranks last.
    const auto weights = (((ranks.max() + 1) / 2).log() - ranks.log()).relu();
    return -weights / weights.sum();
  }

  [[nodiscard]] fwdgrad::RuleTraits traits() const override { return {.min_losses = 2}; }
};

/// Directions from N(0, sigma^2 C), for one float64 vector of parameters.
class AdaptedCovariance : public fwdgrad::LearningNoise {
 public:
  AdaptedCovariance(int64_t dimension, double sigma)
      : sigma_(torch::tensor(sigma, torch::kDouble)),
        covariance_(torch::eye(dimension, torch::kDouble)),
        sigma_path_(torch::zeros(dimension, torch::kDouble)),
        covariance_path_(torch::zeros(dimension, torch::kDouble)) {}

  [[nodiscard]] std::shared_ptr<const fwdgrad::Directions> draw(
      const fwdgrad::DrawContext& context) const override {
    const auto shape = [root = sigma_ * covariance_to_the(0.5)](std::vector<torch::Tensor> noise) {
      return std::vector{noise[0].matmul(root)};
    };
    return fwdgrad::transformed(fwdgrad::draw_standard(context), shape);
  }

  void update(const fwdgrad::NoiseFeedback& feedback) override {
    const auto weights = -feedback.coefficients;
    const auto steps = feedback.readings.directions().dense() / sigma_;  // y, [population, n]
    const auto mean_step = weights.matmul(steps);

    // The default rates (Eqs. 55 to 58), and the expected length of a standard normal vector.
    const auto n = static_cast<double>(steps.size(1));
    const double mu_eff = 1 / weights.square().sum().item<double>();
    const double c_sigma = (mu_eff + 2) / (n + mu_eff + 5);
    const double damping = 1 + c_sigma + (2 * std::max(0.0, std::sqrt((mu_eff - 1) / (n + 1)) - 1));
    const double c_c = (4 + (mu_eff / n)) / (n + 4 + (2 * mu_eff / n));
    const double c_1 = 2 / (std::pow(n + 1.3, 2) + mu_eff);
    const double c_mu =
        std::min(1 - c_1, 2 * (mu_eff - 2 + (1 / mu_eff)) / (std::pow(n + 2, 2) + mu_eff));
    const double chance_length = std::sqrt(n) * (1 - (1 / (4 * n)) + (1 / (21 * n * n)));

    // Sigma grows while successive steps agree more than they would by chance (Eqs. 43 and 44).
    const auto whitened_step = covariance_to_the(-0.5).matmul(mean_step);
    sigma_path_ =
        (1 - c_sigma) * sigma_path_ + std::sqrt(c_sigma * (2 - c_sigma) * mu_eff) * whitened_step;
    const double length = sigma_path_.norm().item<double>() / chance_length;
    sigma_ = sigma_ * std::exp(c_sigma / damping * (length - 1));

    // While sigma is far too small, h = 0 stalls the covariance's path, or C would grow too fast.
    ++generations_;
    const double warmed_up = std::sqrt(1 - std::pow(1 - c_sigma, 2 * generations_));
    const double h = length / warmed_up < 1.4 + (2 / (n + 1)) ? 1 : 0;
    covariance_path_ =
        (1 - c_c) * covariance_path_ + h * std::sqrt(c_c * (2 - c_c) * mu_eff) * mean_step;

    // The rank-one and rank-mu updates (Eq. 47).
    const double kept = 1 - c_1 - c_mu + ((1 - h) * c_1 * c_c * (2 - c_c));
    covariance_ = kept * covariance_ + c_1 * covariance_path_.outer(covariance_path_) +
                  c_mu * (steps.t() * weights).matmul(steps);
  }

  [[nodiscard]] std::vector<torch::Tensor> state() const override {
    return {sigma_, covariance_, sigma_path_, covariance_path_, torch::tensor(generations_)};
  }

  void set_state(std::vector<torch::Tensor> state) override {
    sigma_ = state.at(0);
    covariance_ = state.at(1);
    sigma_path_ = state.at(2);
    covariance_path_ = state.at(3);
    generations_ = state.at(4).item<int64_t>();
  }

 private:
  [[nodiscard]] torch::Tensor covariance_to_the(double power) const {
    const auto [values, vectors] = torch::linalg_eigh(covariance_);
    return (vectors * values.pow(power)).matmul(vectors.t());
  }

  torch::Tensor sigma_, covariance_, sigma_path_, covariance_path_;
  int64_t generations_ = 0;
};

}  // namespace

int main(int argc, char** argv) {
  // An ellipsoid with a condition number of a million, whose axes are not those of x.
  const int64_t n = 20;
  const auto curvatures = torch::logspace(0, 6, n, 10, torch::kDouble);
  const auto irregular = torch::arange(n * n, torch::kDouble).square().sin().view({n, n});
  const auto rotation = std::get<0>(torch::linalg_qr(irregular));

  const auto x = torch::full({n}, 3, torch::kDouble);
  fwdgrad::Estimator estimator({x}, {.population = 4 + static_cast<int64_t>(3 * std::log(n)),
                                     .probe = fwdgrad::Plain{.sigma = 1},
                                     .seed = argc > 1 ? std::stoull(argv[1]) : 0,
                                     .rule = std::make_shared<Recombination>(),
                                     .noise = std::make_shared<AdaptedCovariance>(n, /*sigma=*/1)});
  torch::optim::SGD sgd({x}, 1);
  for (int64_t evaluations = 0; evaluations < 25'000;) {
    const auto candidates = estimator.ask();
    const auto losses = candidates.dense().matmul(rotation).square().matmul(curvatures);
    evaluations += candidates.size();
    if (losses.min().item<double>() <= 1e-8) {
      std::cout << evaluations << " evaluations reached a loss of 1e-8.\n";
      return 0;
    }
    sgd.zero_grad();
    estimator.tell(candidates, losses);
    sgd.step();
  }
  std::cout << "The loss did not reach 1e-8.\n";
  return 1;
}
