// mnist_compare's flags, and the settings file that stands for them.
#pragma once

#include <CLI/CLI.hpp>
#include <string>

#include "common/hardware.h"
#include "fwdgrad/experiments/settings.h"

namespace fwdgrad::apps {

struct CompareArguments {
  detail::Grid grid;
  detail::Protocol protocol;
  Hardware hardware;
  /// Empty for the bundled MNIST.
  std::string data;
  /// Empty for a new folder.
  std::string out;
};

/// Flags win over `--config`, which wins over `--preset`.
CompareArguments parse_arguments(CLI::App& app, int argc, char** argv);

/// Returns everything but `out`, as `--config` reads it.
std::string settings_text(const CompareArguments& arguments);

}  // namespace fwdgrad::apps
