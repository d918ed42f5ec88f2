// Trains a classifier on MNIST with backprop, forward gradients and evolution strategies.
#include <ATen/Context.h>
#include <spdlog/spdlog.h>

#include <filesystem>
#include <iostream>

#include "apps/mnist_compare/crew.h"
#include "apps/mnist_compare/experiments/cells.h"
#include "apps/mnist_compare/experiments/examples.h"
#include "apps/mnist_compare/experiments/feasible.h"
#include "apps/mnist_compare/settings_file.h"
#include "apps/mnist_compare/sweep.h"
#include "apps/mnist_compare/unused_flags.h"
#include "apps/support/app.h"
#include "apps/support/ranks.h"

namespace fwdgrad::apps {
namespace {

constexpr int64_t kAccuracyPoints = 20;

/// A seed gives the same bits only on the same device and threads, so unless those are chosen, a
/// sweep resumes on the ones that it started on.
c10::Device acquire_hardware(CompareArguments& arguments, Communicator& ranks) {
  const auto stored = ranks.rank() == 0 ? settings_to_resume(arguments) : std::nullopt;
  const auto started_on = stored ? stored->hardware : Hardware{};
  const auto device = ranks.broadcast(started_on.device);
  auto& hardware = arguments.hardware;
  hardware.device = hardware.device == "auto" ? device : hardware.device;
  return hardware.acquire(ranks, started_on.threads);
}

void record_checksums(const Experiment& experiment, CompareArguments& arguments) {
  const auto* script = experiment.architecture.script();
  arguments.data_checksum = fmt::format("{:08x}", data_checksum(experiment.data));
  arguments.model_checksum = script != nullptr ? fmt::format("{:08x}", script->checksum()) : "";
}

void log_start(const CompareArguments& arguments, const Experiment& experiment, int64_t ranks) {
  spdlog::info("{} training and {} test examples of {} classes, from {:?}",
               experiment.data.train.size(), experiment.data.test.size(), experiment.data.classes,
               experiment.data.source.string());
  spdlog::info("on {} with {} threads, into {:?}", arguments.hardware.device,
               arguments.hardware.threads, arguments.out);
  if (ranks > 1) {
    spdlog::info("{} such ranks share each population, and exchange {}", ranks,
                 name_of(arguments.exchange));
  }
  if (const auto* script = experiment.architecture.script()) {
    spdlog::info("the model has {} weights to train", experiment.architecture.size(0).weights);
    if (script->ignores_training_mode()) {
      spdlog::warn(
          "the model's dropout or BatchNorm is the same in training as in evaluation, as after a "
          "trace. torch.jit.script keeps both modes");
    }
  }
  if (arguments.protocol.backend == Backend::kSimulated) {
    spdlog::info(
        "fg is simulated by backprop: its accuracy is FG's, but its time and memory are not");
  }
  warn_if_no_gnuplot();
}

void compare(const CLI::App& app, CompareArguments arguments, const Ranks& ranks) {
  // Adam's moments for a unit that has died decay into denormal numbers, on which a processor is
  // slow. This comes first, because LibTorch's threads inherit the mode only as they start.
  at::Context::setFlushDenormal(true);
  const auto device = acquire_hardware(arguments, *ranks);
  const Sharding sharding{.communicator = ranks, .exchange = arguments.exchange};
  const auto& protocol = arguments.protocol;
  const auto data = load_dataset(
      arguments.data.empty() ? bundled_mnist() : std::filesystem::path(arguments.data), device);
  const Architecture architecture(protocol, data.image_shape, data.classes, device);
  const Experiment experiment{
      .protocol = protocol,
      .architecture = architecture,
      .data = data,
      .accuracy_points = arguments.tune ? kAccuracyPoints : 0,
      .diagnosis_samples = arguments.diagnose ? arguments.diagnose_samples : 0,
      .sharding = sharding};
  check_feasible(experiment, arguments.grid);
  Dataset split;
  std::optional<Experiment> validation;
  if (arguments.tune) {
    split = validation_split(data, protocol.seed);
    validation.emplace(Experiment{
        .protocol = protocol, .architecture = architecture, .data = split, .sharding = sharding});
    check_feasible(*validation, arguments.grid);
  }
  record_checksums(experiment, arguments);
  require_same_settings(*ranks, arguments);
  ranks->gather({});  // Nothing is written unless every rank has come this far.
  if (ranks->rank() > 0) {
    follow_sweep(*ranks, experiment, validation);
    return;
  }

  arguments.out = output_folder(arguments.out, "mnist").string();
  const FolderLock lock(arguments.out);
  if (auto stored = settings_to_resume(arguments)) {
    // The number of ranks may change, and each one's share of the cores with it.
    if (ranks->size() > 1) {
      stored->hardware.threads = arguments.hardware.threads;
    }
    require_same_settings(*stored, arguments);
  }
  SweepFolder folder(arguments.out, {.settings = settings_text(arguments),
                                     .tuned = arguments.tune,
                                     .diagnosed = arguments.diagnose,
                                     .resume = arguments.resume});
  log_start(arguments, experiment, ranks->size());
  warn_of_unused_flags(app, arguments, ranks->size());
  run_sweep(arguments, experiment, validation, folder, *ranks);

  const auto outcomes = folder.results().outcomes();
  const auto cells = cells_of(outcomes);
  const auto table = arguments.tune ? tuned_table(cells) : summary_table(cells);
  // A stream does not throw, so the plots are drawn even if this cannot be written.
  std::cout << '\n' << format_table(table) << '\n';
  if (arguments.diagnose) {
    std::cout << "Against backprop, as means along the runs:\n\n"
              << format_table(diagnosis_table(cells)) << '\n';
  }
  std::cout << "Results are in " << arguments.out << '\n';
  folder.draw();
}

}  // namespace
}  // namespace fwdgrad::apps

int main(int argc, char** argv) {
  namespace apps = fwdgrad::apps;
  return apps::run_app_on_ranks(
      "mnist_compare",
      "Trains a classifier on MNIST with backprop, forward gradients and evolution strategies.",
      [&](CLI::App& app, const apps::Ranks& ranks) {
        apps::compare(app, apps::parse_arguments(app, argc, argv), ranks);
      });
}
