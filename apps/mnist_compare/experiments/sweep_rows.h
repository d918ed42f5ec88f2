// Outcomes as the rows of a sweep's CSV files. docs/formats.md describes the columns.
#pragma once

#include <string_view>
#include <vector>

#include "apps/mnist_compare/experiments/outcome.h"
#include "apps/support/report/csv_log.h"

namespace fwdgrad::apps {

/// The columns that name the run, with which every file starts.
inline constexpr std::string_view kRunColumns = "method,population,width,lr,repeat";

CsvRow run_row(const Run& run);
Run run_of(const CsvRow& row);

/// One file's share of an outcome.
struct Sheet {
  std::string_view file;
  /// Those after `kRunColumns`.
  std::string_view columns;
  /// Returns the rows, without the run's columns.
  std::vector<CsvRow> (*write)(const Outcome& outcome);
  /// Puts a row back. Throws if it makes no sense.
  void (*read)(const CsvRow& row, Outcome& outcome);
  /// For a sheet with several rows for a run. Sorts what was read by step, and returns whether it
  /// is all there, once.
  bool (*put_in_order)(Outcome& outcome) = nullptr;
};

/// One row for each run, and for each trial of a search.
extern const Sheet kResultsSheet;
extern const Sheet kTrialsSheet;

/// The details of the runs.
extern const Sheet kCurvesSheet;
extern const Sheet kCostsSheet;
extern const Sheet kAccuracySheet;
extern const Sheet kDiagnosisSheet;

}  // namespace fwdgrad::apps
