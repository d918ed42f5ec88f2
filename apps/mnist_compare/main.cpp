// Trains a perceptron on MNIST with backprop, forward gradients and evolution strategies.
#include <spdlog/spdlog.h>

#include <filesystem>

#include "common/app.h"
#include "common/progress.h"
#include "fwdgrad/experiments/sweep_folder.h"
#include "fwdgrad/experiments/train.h"
#include "mnist_compare/arguments.h"

namespace fwdgrad::apps {
namespace {

namespace fs = std::filesystem;
using detail::Outcome;
using detail::Run;

/// Roughly what a step costs, in hidden units of one member. It only weighs the time left.
double step_cost(const Run& run) {
  // A guess rules out the reduced draw.
  const int64_t members = run.population * (detail::traits(run.method).has_guess ? 8 : 1);
  return static_cast<double>((run.width * (members + 20)) + (run.population > 0 ? 4000 : 2000));
}

std::string describe(const Run& run) {
  return fmt::format("{}, width {}, lr {}", run.series_label(), run.width, run.learning_rate);
}

void log_outcome(const Outcome& outcome, size_t number, size_t total) {
  const auto result = outcome.diverged ? fmt::format("diverged at step {}", outcome.steps)
                                       : fmt::format("loss {:.3f}, accuracy {:.4f}",
                                                     outcome.train_loss, outcome.test_accuracy);
  spdlog::info("[{}/{}] {}: {} ({:.1f} s)", number, total, describe(outcome.run), result,
               outcome.train_seconds);
  if (outcome.sigma_too_small) {
    spdlog::warn("most of that run's first differences rounded to zero in float32; raise --sigma");
  }
}

std::vector<Outcome> run_all(const CompareArguments& arguments, const detail::Dataset& data,
                             detail::SweepFolder& folder) {
  const auto runs = arguments.grid.runs();
  const int64_t steps = arguments.protocol.steps(data.train.size());
  double work = 0;
  for (const auto& run : runs) {
    work += step_cost(run) * static_cast<double>(steps);
  }

  Progress progress(work);
  std::vector<Outcome> outcomes;
  for (const auto& run : runs) {
    progress.describe(describe(run));
    const auto& outcome = outcomes.emplace_back(
        detail::train(arguments.protocol, run, data, [&] { progress.advance(step_cost(run)); }));
    folder.record(outcome);
    progress.skip(step_cost(run) * static_cast<double>(steps - outcome.steps));
    progress.clear();
    log_outcome(outcome, outcomes.size(), runs.size());
  }
  return outcomes;
}

void compare(CompareArguments arguments) {
  const auto device = arguments.hardware.acquire();
  const auto data = detail::load_dataset(
      arguments.data.empty() ? bundled_mnist() : fs::path(arguments.data), device);
  detail::check_feasible(arguments.protocol, arguments.grid, data);
  const auto out = output_folder(arguments.out, "mnist");
  detail::SweepFolder folder(out, settings_text(arguments));

  spdlog::info("{} training and {} test examples, on {} with {} threads, into {}",
               data.train.size(), data.test.size(), arguments.hardware.device,
               arguments.hardware.threads, out.string());
  warn_if_no_gnuplot();
  const auto outcomes = run_all(arguments, data, folder);
  const auto cells = detail::cells_of(outcomes);
  fmt::print("\n{}\nResults are in {}\n", detail::format_table(detail::summary_table(cells)),
             out.string());
  folder.draw(cells);
}

}  // namespace
}  // namespace fwdgrad::apps

int main(int argc, char** argv) {
  namespace apps = fwdgrad::apps;
  return apps::run_app(
      "mnist_compare",
      "Trains a perceptron on MNIST with backprop, forward gradients and evolution strategies.",
      [&](CLI::App& app) { apps::compare(apps::parse_arguments(app, argc, argv)); });
}
