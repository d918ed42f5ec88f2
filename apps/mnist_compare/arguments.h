// mnist_compare's flags.
#pragma once

#include <CLI/CLI.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "apps/support/hardware.h"
#include "apps/support/training/settings.h"

namespace fwdgrad::apps {

struct CompareArguments {
  Grid grid;
  Protocol protocol;
  bool tune = false;
  bool diagnose = false;
  int64_t diagnose_samples = 100;
  bool save_models = false;
  Hardware hardware;
  /// Empty for the bundled MNIST.
  std::string data;
  /// What a settings file has recorded of the data and of a model's file. Only resuming uses them.
  std::string data_checksum;
  std::string model_checksum;

  // These change no result, and are not recorded.
  /// Empty for a new folder.
  std::string out;
  bool resume = false;
  double checkpoint_seconds = 60;
  /// This and the number of ranks change results only by rounding.
  Exchange exchange = Exchange::kSums;
};

std::vector<std::string_view> method_names(const Grid& grid);

/// Flags win over `--config`, which wins over `--preset`.
CompareArguments parse_arguments(CLI::App& app, int argc, const char* const* argv);

}  // namespace fwdgrad::apps
