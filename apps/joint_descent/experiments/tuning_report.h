// What joint_descent mnist prints and writes.
#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "apps/joint_descent/experiments/tuning_outcome.h"
#include "apps/support/report/claims.h"
#include "apps/support/report/output_file.h"

namespace fwdgrad::apps {

/// results.csv and curves.csv, which grow as each run ends.
class TuningFiles {
 public:
  explicit TuningFiles(const std::filesystem::path& folder);

  void add(const TuningOutcome& outcome);

 private:
  OutputFile results_;
  OutputFile curves_;
};

/// Gathers the outcomes of each label, in the order that the labels first come.
std::vector<std::vector<TuningOutcome>> group_repeats(std::span<const TuningOutcome> outcomes);

/// Writes the plot `tuning`.
void plot_tuning(const TuningProtocol& protocol, std::span<const TuningOutcome> outcomes,
                 const std::filesystem::path& folder);

std::string format_tuning_table(std::span<const TuningOutcome> outcomes);

/// Those that apply to the protocol and the data.
Claims tuning_claims(const TuningProtocol& protocol, TuningDataSet data_set,
                     std::span<const TuningOutcome> outcomes);

/// A line that says why some claims do not apply, or nothing if all do.
std::string unchecked_claims_note(const TuningProtocol& protocol, TuningDataSet data_set);

}  // namespace fwdgrad::apps
