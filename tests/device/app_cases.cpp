#include "device/app_run.h"
#include "device/cases.h"

namespace fwdgrad::testing {

std::vector<DeviceCase> app_cases() {
  using apps::Method;
  std::vector<DeviceCase> cases;
  for (const std::string model : {"mlp", "cnn"}) {
    for (size_t i = 0; i < names(Method{}).size(); ++i) {
      const auto method = static_cast<Method>(i);
      const auto perturb = traits(method).perturb;
      const bool finds_layers = model == "cnn" && perturb != Perturb::kWeights;
      if (finds_layers && perturb != Perturb::kActivations) {
        continue;  // These need the perceptron.
      }
      const bool solves = method == Method::kProjected || method == Method::kGaussNewton;
      // The app reads each step's loss, to stop a run that diverges.
      cases.push_back(
          {.name = c10::str(traits(method).name, " on the app's ", model),
           .waits = 1U + (method == Method::kBackprop ? 0 : kWaitsOfBackward) + (solves ? 1 : 0),
           .start =
               [=](at::Device device) {
                 const auto run =
                     std::make_shared<AppRun>(model, method, apps::OptimizerKind::kSgd, device);
                 return Descent{.weights = run->weights(), .step = [run] { run->training.step(); }};
               },
           .tolerance = kAppTolerance});
    }
  }
  return cases;
}

}  // namespace fwdgrad::testing
