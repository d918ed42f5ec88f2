// The settings.toml that stands for a sweep's flags.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "apps/mnist_compare/arguments.h"
#include "fwdgrad/distributed/communicator.h"

namespace fwdgrad::apps {

/// Returns what decides the results, as `--config` reads it.
std::string settings_text(const CompareArguments& arguments);

/// Returns the settings of the sweep that `arguments` resume, if it has been started.
std::optional<CompareArguments> settings_to_resume(const CompareArguments& arguments);

/// Throws, naming the first setting that differs. Data and a model may have moved, but not changed.
void require_same_settings(const CompareArguments& stored, const CompareArguments& arguments);

/// Throws on a rank whose settings are not rank 0's. Data and a model may be in other places.
void require_same_settings(Communicator& ranks, CompareArguments arguments);

}  // namespace fwdgrad::apps
