// A noise of your own: each layer is perturbed in proportion to the size of its weights. One sigma
// then suits a network whose layers differ in size by a factor of a thousand.
#include <fwdgrad/fwdgrad.h>

#include <iostream>

namespace nn = torch::nn;

namespace {

/// Gaussian noise with a standard deviation for each parameter tensor.
class LayerScales : public fwdgrad::Noise {
 public:
  explicit LayerScales(std::vector<double> scales) : scales_(std::move(scales)) {}

  [[nodiscard]] std::shared_ptr<const fwdgrad::Directions> draw(
      const fwdgrad::DrawContext& context) const override {
    // Noise that is s times as large makes the estimate s^2 times as large, so that is undone.
    return fwdgrad::transformed(fwdgrad::draw_standard(context), times_scales(1), times_scales(-2));
  }

  [[nodiscard]] fwdgrad::NoiseTraits traits() const override {
    return {.unbiased = true, .weights_only = true};
  }

 private:
  [[nodiscard]] fwdgrad::Transform times_scales(double power) const {
    return [scales = scales_, power](std::vector<torch::Tensor> tensors) {
      for (size_t i = 0; i < tensors.size(); ++i) {
        tensors[i] = tensors[i] * std::pow(scales.at(i), power);
      }
      return tensors;
    };
  }

  std::vector<double> scales_;
};

}  // namespace

int main() {
  torch::manual_seed(0);
  // The inputs are in the thousands, so the first layer's weights are in the thousandths.
  const auto inputs = 1000 * torch::randn({256, 4});
  const auto targets = (inputs.sum(1, /*keepdim=*/true) / 2000).sin();
  nn::Sequential net(nn::Linear(4, 8), nn::Tanh(), nn::Linear(8, 1));
  net->parameters().front().detach().div_(1000);
  const auto loss = [&] { return torch::mse_loss(net->forward(inputs), targets); };

  std::vector<double> scales;
  std::vector<torch::optim::OptimizerParamGroup> groups;
  for (const auto& parameter : net->parameters()) {
    scales.push_back(parameter.square().mean().sqrt().item<double>());
    groups.emplace_back(std::vector{parameter},
                        std::make_unique<torch::optim::AdamOptions>(0.03 * scales.back()));
  }
  fwdgrad::EstimatorOptions options{.population = 32, .probe = fwdgrad::Antithetic{.sigma = 0.01}};
  std::cout << "With one scale:\n" << fwdgrad::diagnose(fwdgrad::Estimator(*net, options), loss);
  options.noise = std::make_shared<LayerScales>(scales);
  fwdgrad::Estimator estimator(*net, options);
  std::cout << "\nWith a scale for each layer:\n" << fwdgrad::diagnose(estimator, loss);

  fwdgrad::optim::Adam adam(groups);
  const auto first = loss().item<double>();
  for (int step = 0; step < 400; ++step) {
    adam.zero_grad();
    estimator.backward(loss);
    adam.step();
  }
  const auto last = loss().item<double>();
  std::cout << "\nThe loss fell from " << first << " to " << last << ".\n";
  return last < first / 5 ? 0 : 1;
}
