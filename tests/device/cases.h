// Every family of estimator and optimiser, as a small problem that can be set up on any device.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "support/testing.h"

namespace fwdgrad::testing {

struct Descent {
  std::vector<at::Tensor> weights;
  std::function<void()> step;
};

struct DeviceCase {
  std::string name;
  /// The most times that a step after the first makes the host wait. docs/cuda.md lists these.
  size_t waits = 0;
  std::function<Descent(at::Device)> start;
  /// How far devices may differ, as a share of the largest move. The default is for float64, with
  /// room for the cancellation in ES and for the conditioning of a solve.
  double tolerance = 1e-8;
};

inline constexpr int kDeviceSteps = 6;
/// `backward` and `tell` find out whether every loss failed.
inline constexpr size_t kWaitsOfBackward = 1;

std::vector<DeviceCase> estimator_cases();
std::vector<DeviceCase> optimizer_cases();
/// The steps of mnist_compare.
std::vector<DeviceCase> app_cases();
/// All of those that are built.
const std::vector<DeviceCase>& device_cases();

/// A float64 perceptron on `device`, large enough for the reduced draw with a population of 12.
Classifier classifier_on(at::Device device);

/// Requires that `kDeviceSteps` steps move the weights on `device` as they do on the CPU.
void require_same_descent(const DeviceCase& given, at::Device device);

/// Requires that the batched passes of an estimate drop the same units as its unperturbed one.
void require_one_dropout_mask(at::Device device);

}  // namespace fwdgrad::testing
