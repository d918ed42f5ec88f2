#include "apps/mnist_compare/experiments/ledger.h"

#include <fmt/format.h>

#include <ranges>
#include <stdexcept>
#include <utility>

namespace fwdgrad::apps {

Ledger::Ledger(std::filesystem::path folder, std::vector<Sheet> sheets)
    : folder_(std::move(folder)), sheets_(std::move(sheets)) {
  for (const auto& sheet : sheets_) {
    const auto& log =
        logs_.emplace_back(folder_ / sheet.file, fmt::format("{},{}", kRunColumns, sheet.columns),
                           [&](const CsvRow& row, bool ended) { read_row(sheet, row, ended); });
    for (auto& [run, outcome] : outcomes_) {
      if (sheet.put_in_order != nullptr && !(log.started() && sheet.put_in_order(outcome))) {
        refuse(sheet, run, "lacks or repeats rows of");
      }
    }
  }
  for (auto& log : logs_) {
    log.start();
  }
}

void Ledger::read_row(const Sheet& sheet, const CsvRow& row, bool ended) {
  const Run run = run_of(row);
  if (&sheet == &sheets_.front() && ended && !outcomes_.emplace(run, Outcome{.run = run}).second) {
    throw std::runtime_error("an earlier line has the same run. Remove one of them");
  }
  if (const auto found = outcomes_.find(run); found != outcomes_.end()) {
    sheet.read(row, found->second);
  } else {
    unfinished_.insert(run);
  }
}

void Ledger::refuse(const Sheet& sheet, const Run& run, std::string_view fault) const {
  throw std::runtime_error(fmt::format(
      "cannot resume: {:?} {} the run {},{},{},{},{}. Restore the folder's files, or delete that "
      "run's row from {}",
      (folder_ / sheet.file).string(), fault, name_of(run.method), run.population, run.width,
      run.learning_rate, run.repeat, sheets_.front().file));
}

void Ledger::require_from(std::span<const Run> runs, int64_t steps) const {
  const std::set<Run> planned(runs.begin(), runs.end());
  for (const auto& [run, outcome] : outcomes_) {
    if (!planned.contains(run)) {
      refuse(sheets_.front(), run, "has a row that these settings do not give, for");
    }
    if (!outcome.diverged && outcome.steps != steps) {
      refuse(sheets_.front(), run,
             fmt::format("has {} steps, where these settings give {}, for", outcome.steps, steps));
    }
  }
}

const Outcome* Ledger::find(const Run& run) const {
  const auto found = outcomes_.find(run);
  return found == outcomes_.end() ? nullptr : &found->second;
}

const Outcome& Ledger::record(const Outcome& outcome) {
  std::function<bool(const CsvRow&)> replaces;
  if (unfinished_.erase(outcome.run) > 0) {
    replaces = [&](const CsvRow& row) { return run_of(row) == outcome.run; };
  }
  Outcome recorded{.run = outcome.run};
  for (size_t i = sheets_.size(); i-- > 0;) {
    auto rows = sheets_[i].write(outcome);
    for (auto& row : rows) {
      row.merge(run_row(outcome.run));
      sheets_[i].read(row, recorded);
    }
    logs_[i].append(rows, replaces);
  }
  return outcomes_[outcome.run] = std::move(recorded);
}

std::vector<Outcome> Ledger::outcomes() const {
  const auto values = std::views::values(outcomes_);
  return {values.begin(), values.end()};
}

}  // namespace fwdgrad::apps
