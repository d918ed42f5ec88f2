// Trains a recurrent cell over 1,000 time steps, to follow a running average of its input. Forward
// gradients keep no graph, so memory does not grow with the length, and nothing is truncated.
#include <fwdgrad/fwdgrad.h>

#include <iostream>

namespace nn = torch::nn;

int main() {
  constexpr int kLength = 1000;
  torch::manual_seed(0);
  nn::RNNCell cell(1, 16);
  nn::Linear head(16, 1);
  const nn::ModuleList net(cell, head);
  torch::optim::Adam adam(net->parameters(), 0.02);
  fwdgrad::Estimator estimator(*net, {.population = 32, .seed = 7});

  const auto loss = [&] {
    torch::Tensor state;
    auto average = torch::zeros({4, 1});
    auto error = torch::zeros({});
    for (int time = 0; time < kLength; ++time) {
      const auto input = 3 * torch::randn({4, 1});  // Every member sees the same random numbers.
      average = average.lerp(input, 0.2);
      state = cell->forward(input, state);
      error = error + (head->forward(state) - average).square().mean();
    }
    return error / kLength;
  };

  std::vector<double> losses;
  for (int step = 0; step < 20; ++step) {
    adam.zero_grad();
    losses.push_back(estimator.backward(loss).loss.item<double>());
    adam.step();
  }
  std::cout << "loss: from " << losses.front() << " to " << losses.back() << '\n';
  return losses.back() < losses.front() / 2 ? 0 : 1;
}
