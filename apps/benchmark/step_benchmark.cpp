// Times one training step of the Figure 2 network on random data, as pytorch_baseline.py does.
#include <torch/cuda.h>

#include "apps/benchmark/gauges.h"
#include "apps/support/flags.h"
#include "apps/support/hardware.h"
#include "apps/support/ranks.h"
#include "apps/support/training/trainer.h"

namespace fwdgrad::apps {
namespace {

constexpr int64_t kInputs = 784;
constexpr int64_t kClasses = 10;

double milliseconds_per_step(const Protocol& protocol, const Run& run, at::Device device,
                             int64_t steps, const Sharding& sharding) {
  Trainer trainer(protocol, run, Architecture(protocol, {kInputs}, kClasses, device), sharding);
  at::manual_seed(protocol.seed);  // All ranks need the same batch.
  const auto inputs = at::rand({protocol.batch_size, kInputs}, device);
  const auto labels =
      at::arange(protocol.batch_size, at::dtype(at::kLong).device(device)) % kClasses;
  const auto step = [&] {
    trainer.step(inputs, labels);
    if (device.is_cuda()) {
      torch::cuda::synchronize(device.index());
    }
  };
  return median_milliseconds(step, steps);
}

void benchmark(CLI::App& app, int argc, char** argv, const Ranks& ranks) {
  Protocol protocol;
  Run run{
      .method = Method::kForwardGradient, .population = 100, .width = 100, .learning_rate = 1e-4};
  Hardware hardware{.device = "cpu", .threads = ranks->size() == 1 ? 2 : 0};
  Sharding sharding{.communicator = ranks};
  int64_t steps = 50;
  const auto count = whole_number(1, 100'000);
  app.add_option("--method", run.method)->transform(one_of<Method>());
  app.add_option("--backend", protocol.backend)->transform(one_of<Backend>());
  app.add_option("--distribution", protocol.distribution)->transform(one_of<Distribution>());
  app.add_option("--width", run.width)->transform(count);
  app.add_option("--depth", protocol.depth)->transform(whole_number(1, 100));
  app.add_option("--population", run.population)->transform(count);
  app.add_option("--batch-size", protocol.batch_size)->transform(count);
  app.add_option("--steps", steps)->transform(count);
  add_hardware_flags(app, hardware);
  add_exchange_flag(app, sharding.exchange);
  app.parse(argc, argv);

  const double milliseconds =
      milliseconds_per_step(protocol, run, hardware.acquire(*ranks), steps, sharding);
  fmt::print("{{\"milliseconds\": {:.4f}, \"peak_mib\": {:.1f}}}\n", milliseconds,
             peak_memory_mib());
}

}  // namespace
}  // namespace fwdgrad::apps

int main(int argc, char** argv) {
  return fwdgrad::apps::run_app_on_ranks(
      "step_benchmark", "Prints a training step's time and peak host memory as JSON.",
      [&](CLI::App& app, const auto& ranks) { fwdgrad::apps::benchmark(app, argc, argv, ranks); });
}
