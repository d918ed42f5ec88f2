// A run of mnist_compare on a few random images.
#pragma once

#include <string>

#include "apps/mnist_compare/experiments/training.h"
#include "support/testing.h"

namespace fwdgrad::testing {

/// An epoch has three steps.
struct AppRun {
  AppRun(const std::string& model, apps::Method method, apps::OptimizerKind optimizer,
         at::Device device)
      : protocol{.model = model, .batch_size = 4, .sigma = 0.01, .optimizer = optimizer},
        data(random_data(device)),
        architecture(protocol, data.image_shape, data.classes, device),
        training({.protocol = protocol, .architecture = architecture, .data = data},
                 {.method = method, .population = 3, .width = 5, .learning_rate = 0.05}) {}

  static apps::Dataset random_data(at::Device device) {
    torch::manual_seed(4);
    const apps::Examples examples{.images = torch::randint(256, {12, 16}, at::kByte).to(device),
                                  .labels = torch::randint(3, {12}, at::kLong).to(device)};
    return {.train = examples, .test = examples, .classes = 3, .image_shape = {4, 4}};
  }

  [[nodiscard]] std::vector<at::Tensor> weights() const {
    return training.network().module->parameters();
  }

  apps::Protocol protocol;
  apps::Dataset data;
  apps::Architecture architecture;
  apps::Training training;
};

/// For float32, in which an ES slope at this sigma has about four digits.
inline constexpr double kAppTolerance = 1e-2;

}  // namespace fwdgrad::testing
