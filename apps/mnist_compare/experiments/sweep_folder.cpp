#include "apps/mnist_compare/experiments/sweep_folder.h"

#include <fmt/format.h>

#include <array>
#include <string>
#include <utility>

#include "apps/mnist_compare/experiments/diagnosis_figure.h"
#include "apps/mnist_compare/experiments/sweep_figures.h"
#include "apps/mnist_compare/experiments/tuning_figures.h"
#include "apps/support/report/plot.h"

namespace fwdgrad::apps {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kSettingsFile = "settings.toml";
constexpr std::string_view kCheckpointFile = "checkpoint.pt";
constexpr std::string_view kWeightsFolder = "trained";
constexpr std::array kFigureEndings = {".gp", ".png", ".svg"};

std::vector<Sheet> run_sheets(const FolderOptions& options) {
  std::vector sheets{kResultsSheet, kCurvesSheet, kCostsSheet};
  if (options.tuned) {
    sheets.push_back(kAccuracySheet);
  }
  if (options.diagnosed) {
    sheets.push_back(kDiagnosisSheet);
  }
  return sheets;
}

std::vector<Sheet> trial_sheets(bool tuned) {
  return tuned ? std::vector{kTrialsSheet} : std::vector<Sheet>{};
}

/// All that a sweep may write.
std::vector<std::string> sweep_files(const FolderOptions& options) {
  std::vector<std::string> files;
  for (const auto& sheets : {run_sheets(options), trial_sheets(options.tuned)}) {
    for (const auto& sheet : sheets) {
      files.emplace_back(sheet.file);
    }
  }
  for (const auto name : {kSettingsFile, kCheckpointFile, kWeightsFolder}) {
    files.emplace_back(name);
  }
  std::vector<std::string> figures{"figure2", "curves"};
  if (options.tuned) {
    figures.insert(figures.end(), {"accuracy", "trials"});
  }
  if (options.diagnosed) {
    figures.emplace_back("diagnosis");
  }
  for (const auto& figure : figures) {
    for (const char* ending : kFigureEndings) {
      files.push_back(figure + ending);
    }
  }
  return files;
}

bool is_empty_file(const fs::path& path) { return fs::is_regular_file(path) && fs::is_empty(path); }

/// settings.toml comes first, and whole, so a folder without it has nothing to lose.
fs::path started_folder(fs::path folder, const FolderOptions& options) {
  if (options.resume && SweepFolder::settings_in(folder)) {
    return folder;
  }
  auto files = sweep_files(options);
  // Release 0.1 made its files before it wrote to any.
  std::erase_if(files,
                [&](const auto& name) { return options.resume && is_empty_file(folder / name); });
  prepare_output_folder(folder, std::vector<std::string_view>(files.begin(), files.end()));
  replace_file(folder / kSettingsFile, options.settings);
  return folder;
}

}  // namespace

SweepFolder::SweepFolder(fs::path folder, const FolderOptions& options)
    : folder_(started_folder(std::move(folder), options)),
      tuned_(options.tuned),
      diagnosed_(options.diagnosed),
      results_(folder_, run_sheets(options)),
      trials_(folder_, trial_sheets(tuned_)) {}

std::optional<fs::path> SweepFolder::settings_in(const fs::path& folder) {
  const auto path = folder / kSettingsFile;
  return fs::exists(path) && !is_empty_file(path) ? std::optional(path) : std::nullopt;
}

fs::path SweepFolder::checkpoint() const { return folder_ / kCheckpointFile; }

fs::path SweepFolder::weights(const Run& run) const {
  return folder_ / kWeightsFolder /
         fmt::format("{}_population{}_width{}_lr{}_repeat{}.pt", name_of(run.method),
                     run.population, run.width, run.learning_rate, run.repeat);
}

void SweepFolder::draw() const {
  const auto draw = [&](const Ledger& ledger, const std::string& name, auto figure_of) {
    const auto outcomes = ledger.outcomes();
    std::vector<Figure> sections;
    for (const auto& cells : in_sections(cells_of(outcomes))) {
      sections.push_back(figure_of(cells));
    }
    save_figure(sections, folder_, name);
  };
  draw(results_, "figure2", [&](const auto& cells) { return width_figure(cells, tuned_); });
  draw(results_, "curves", [&](const auto& cells) { return curves_figure(cells, tuned_); });
  if (tuned_) {
    draw(results_, "accuracy", accuracy_figure);
    draw(trials_, "trials", search_figure);
  }
  if (diagnosed_) {
    draw(results_, "diagnosis", [&](const auto& cells) { return diagnosis_figure(cells, tuned_); });
  }
}

}  // namespace fwdgrad::apps
