#include "fwdgrad/experiments/sweep_folder.h"

#include <fmt/format.h>

#include <array>
#include <string>
#include <utility>

#include "fwdgrad/experiments/sweep_figures.h"
#include "fwdgrad/report/plot.h"

namespace fwdgrad::detail {
namespace {

constexpr auto kFiles = std::to_array<std::string_view>(
    {"results.csv", "curves.csv", "settings.toml", "figure2.gp", "figure2.png", "figure2.svg",
     "curves.gp", "curves.png", "curves.svg"});

// Every field is a number or one of our own words, so none needs quoting.
constexpr std::string_view kRunColumns = "method,population,width,lr,repeat";

std::string run_fields(const Run& run) {
  return fmt::format("{},{},{},{},{}", name_of(run.method), run.population, run.width,
                     run.learning_rate, run.repeat);
}

std::filesystem::path prepared(std::filesystem::path folder) {
  prepare_output_folder(folder, kFiles);
  return folder;
}

}  // namespace

SweepFolder::SweepFolder(std::filesystem::path folder, std::string_view settings)
    : folder_(prepared(std::move(folder))),
      results_(folder_ / "results.csv"),
      curves_(folder_ / "curves.csv") {
  OutputFile(folder_ / "settings.toml").append(settings);
  results_.append(fmt::format(
      "{},backend,status,steps,train_loss,test_accuracy,train_seconds,true_gradient,guess_beta\n",
      kRunColumns));
  curves_.append(fmt::format("{},step,batch_loss\n", kRunColumns));
}

void SweepFolder::record(const Outcome& outcome) {
  const auto run = run_fields(outcome.run);
  std::string curve;
  for (const auto point : outcome.curve) {
    curve += fmt::format("{},{},{:.6g}\n", run, point.step, point.batch_loss);
  }
  curves_.append(curve);

  const auto scores = outcome.diverged
                          ? std::string(",")
                          : fmt::format("{:.6g},{:.6g}", outcome.train_loss, outcome.test_accuracy);
  results_.append(fmt::format(
      "{},{},{},{},{},{:.4f},{},{:.6g}\n", run, name_of(outcome.backend),
      outcome.diverged ? "diverged" : "ok", outcome.steps, scores, outcome.train_seconds,
      traits(outcome.run.method).true_gradient ? "yes" : "no", outcome.guess_beta));
}

void SweepFolder::draw(std::span<const Cell> cells) const {
  save_figure(width_figure(cells), folder_, "figure2");
  save_figure(curves_figure(cells), folder_, "curves");
}

}  // namespace fwdgrad::detail
