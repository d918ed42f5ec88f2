// Trains a classifier on MNIST with backprop, forward gradients and evolution strategies.
#include <spdlog/spdlog.h>

#include <filesystem>

#include "common/app.h"
#include "fwdgrad/experiments/cells.h"
#include "fwdgrad/experiments/examples.h"
#include "fwdgrad/experiments/feasible.h"
#include "mnist_compare/settings_file.h"
#include "mnist_compare/sweep.h"

namespace fwdgrad::apps {
namespace {

constexpr int64_t kAccuracyPoints = 20;

/// A seed gives the same bits only on the same device and threads, so unless those are chosen, a
/// sweep resumes on the ones that it started on.
c10::Device acquire_hardware(CompareArguments& arguments) {
  auto& hardware = arguments.hardware;
  if (const auto stored = settings_to_resume(arguments)) {
    hardware.device = hardware.device == "auto" ? stored->hardware.device : hardware.device;
    hardware.threads = hardware.threads == 0 ? stored->hardware.threads : hardware.threads;
  }
  return hardware.acquire();
}

void record_checksums(const detail::Task& task, CompareArguments& arguments) {
  const auto* script = task.architecture.script();
  arguments.data_checksum = fmt::format("{:08x}", detail::data_checksum(task.data));
  arguments.model_checksum = script != nullptr ? fmt::format("{:08x}", script->checksum()) : "";
}

void log_start(const CompareArguments& arguments, const detail::Task& task) {
  spdlog::info("{} training and {} test examples of {} classes, from {:?}", task.data.train.size(),
               task.data.test.size(), task.data.classes, task.data.source.string());
  spdlog::info("on {} with {} threads, into {:?}", arguments.hardware.device,
               arguments.hardware.threads, arguments.out);
  if (const auto* script = task.architecture.script()) {
    spdlog::info("the model has {} weights to train; --widths and --depth do not apply to it",
                 task.architecture.size(0).weights);
    if (script->ignores_training_mode()) {
      spdlog::warn(
          "the model's dropout or BatchNorm is the same in training as in evaluation, as after a "
          "trace. torch.jit.script keeps both modes");
    }
  }
  warn_if_no_gnuplot();
}

void compare(CompareArguments arguments) {
  const auto device = acquire_hardware(arguments);
  const auto& protocol = arguments.protocol;
  const auto data = detail::load_dataset(
      arguments.data.empty() ? bundled_mnist() : std::filesystem::path(arguments.data), device);
  const detail::Architecture architecture(protocol, data.image_shape, data.classes, device);
  const detail::Task task{.protocol = protocol,
                          .architecture = architecture,
                          .data = data,
                          .accuracy_points = arguments.tune ? kAccuracyPoints : 0};
  detail::check_feasible(task, arguments.grid);
  detail::Dataset split;
  std::optional<detail::Task> validation;
  if (arguments.tune) {
    split = detail::validation_split(data, protocol.seed);
    validation.emplace(
        detail::Task{.protocol = protocol, .architecture = architecture, .data = split});
    detail::check_feasible(*validation, arguments.grid);
  }
  record_checksums(task, arguments);

  arguments.out = output_folder(arguments.out, "mnist").string();
  const detail::FolderLock lock(arguments.out);
  if (const auto stored = settings_to_resume(arguments)) {
    require_same_settings(*stored, arguments);
  }
  detail::SweepFolder folder(
      arguments.out,
      {.settings = settings_text(arguments), .tuned = arguments.tune, .resume = arguments.resume});
  log_start(arguments, task);
  run_sweep(arguments, task, validation, folder);

  const auto outcomes = folder.results().outcomes();
  const auto cells = detail::cells_of(outcomes);
  const auto table = arguments.tune ? detail::tuned_table(cells) : detail::summary_table(cells);
  fmt::print("\n{}\nResults are in {}\n", detail::format_table(table), arguments.out);
  folder.draw();
}

}  // namespace
}  // namespace fwdgrad::apps

int main(int argc, char** argv) {
  namespace apps = fwdgrad::apps;
  return apps::run_app(
      "mnist_compare",
      "Trains a classifier on MNIST with backprop, forward gradients and evolution strategies.",
      [&](CLI::App& app) { apps::compare(apps::parse_arguments(app, argc, argv)); });
}
