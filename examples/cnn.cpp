// Trains an unmodified convolutional network by forward gradients, to tell which of four ways the
// stripes of a noisy image run.
#include <fwdgrad/fwdgrad.h>

#include <iostream>
#include <numbers>

namespace nn = torch::nn;

namespace {

/// Returns 12 by 12 images, and their labels.
std::pair<torch::Tensor, torch::Tensor> stripes(int64_t count) {
  const auto labels = torch::randint(4, {count}, torch::kLong);
  const auto angle = (labels * std::numbers::pi / 4).view({-1, 1, 1, 1});
  const auto pixels = torch::arange(12.0);
  const auto across = angle.cos() * pixels + angle.sin() * pixels.unsqueeze(1);
  return {(across + 6 * torch::rand_like(angle)).sin() + torch::randn_like(across), labels};
}

}  // namespace

int main() {
  torch::manual_seed(0);
  nn::Sequential net(nn::Conv2d(1, 8, 5), nn::BatchNorm2d(8), nn::ReLU(), nn::MaxPool2d(4),
                     nn::Flatten(), nn::Dropout(0.1), nn::Linear(32, 4));
  torch::optim::Adam adam(net->parameters(), 0.01);
  fwdgrad::Estimator estimator(*net, {.population = 16, .seed = 7});

  for (int step = 0; step < 600; ++step) {
    const auto batch = stripes(32);  // Outside the closure, which may run several times.
    adam.zero_grad();
    estimator.backward(
        [&] { return nn::functional::cross_entropy(net->forward(batch.first), batch.second); });
    adam.step();
  }

  net->eval();
  const auto [images, labels] = stripes(1000);
  const auto accuracy = net->forward(images).argmax(1).eq(labels).sum().item<double>() / 1000;
  std::cout << "accuracy on new images: " << accuracy << '\n';
  return accuracy > 0.9 ? 0 : 1;
}
