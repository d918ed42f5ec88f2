#include "device/app_run.h"
#include "device/simulated_device.h"
#include "support/files.h"

namespace fwdgrad::testing {

TEST_CASE("A run goes on from a checkpoint that another device wrote", "[device]") {
  const auto device = simulated_device();
  const bool from_cpu = GENERATE(true, false);
  const auto method = GENERATE(apps::Method::kBootstrappedControl, apps::Method::kGuidedStrategy);
  CAPTURE(from_cpu, method);
  AppRun first("mlp", method, apps::OptimizerKind::kAdam, from_cpu ? at::kCPU : device);
  AppRun second("mlp", method, apps::OptimizerKind::kAdam, from_cpu ? device : at::kCPU);
  const TemporaryFolder folder;

  first.training.step();
  first.training.save(folder / "checkpoint.pt");
  REQUIRE(second.training.load(folder / "checkpoint.pt"));
  for (AppRun* run : {&first, &second}) {
    while (!run->training.done()) {
      run->training.step();
    }
  }
  REQUIRE_THAT(second.training.finish().train_loss,
               WithinRel(first.training.finish().train_loss, kAppTolerance));
  REQUIRE(relative_gap(flat_copy(second.weights()), flat_copy(first.weights())) < kAppTolerance);
}

}  // namespace fwdgrad::testing
