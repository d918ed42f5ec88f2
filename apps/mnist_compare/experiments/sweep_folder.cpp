#include "apps/mnist_compare/experiments/sweep_folder.h"

#include <fmt/format.h>

#include <array>
#include <ranges>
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

void redraw(const Figure& figure, const fs::path& folder, const std::string& name) {
  for (const char* ending : kFigureEndings) {
    fs::remove(folder / (name + ending));
  }
  save_figure(figure, folder, name);
}

}  // namespace

Ledger::Ledger(const fs::path& folder, std::vector<Sheet> sheets) : sheets_(std::move(sheets)) {
  for (const auto& sheet : sheets_) {
    const auto keep = [&](const CsvRow& row) {
      const Run run = run_of(row);
      if (&sheet == &sheets_.front()) {
        outcomes_[run].run = run;
      }
      const auto found = outcomes_.find(run);
      if (found != outcomes_.end()) {
        sheet.read(row, found->second);
      }
      return found != outcomes_.end();
    };
    logs_.emplace_back(folder / sheet.file, fmt::format("{},{}", kRunColumns, sheet.columns), keep);
  }
}

const Outcome* Ledger::find(const Run& run) const {
  const auto found = outcomes_.find(run);
  return found == outcomes_.end() ? nullptr : &found->second;
}

const Outcome& Ledger::record(const Outcome& outcome) {
  Outcome recorded{.run = outcome.run};
  for (size_t i = sheets_.size(); i-- > 0;) {
    auto rows = sheets_[i].write(outcome);
    for (auto& row : rows) {
      row.merge(run_row(outcome.run));
      sheets_[i].read(row, recorded);
    }
    logs_[i].append(rows);
  }
  return outcomes_[outcome.run] = std::move(recorded);
}

std::vector<Outcome> Ledger::outcomes() const {
  const auto values = std::views::values(outcomes_);
  return {values.begin(), values.end()};
}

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
  const auto outcomes = results_.outcomes();
  const auto cells = cells_of(outcomes);
  redraw(width_figure(cells, tuned_), folder_, "figure2");
  redraw(curves_figure(cells, tuned_), folder_, "curves");
  if (tuned_) {
    redraw(accuracy_figure(cells), folder_, "accuracy");
    redraw(search_figure(cells_of(trials_.outcomes())), folder_, "trials");
  }
  if (diagnosed_) {
    redraw(diagnosis_figure(cells, tuned_), folder_, "diagnosis");
  }
}

}  // namespace fwdgrad::apps
