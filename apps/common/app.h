// How every app starts and ends.
#pragma once

#include <CLI/CLI.hpp>
#include <filesystem>
#include <functional>

namespace fwdgrad::apps {

/// Sets up logging and `--version`, and calls `body` to add flags, parse them and do the work.
/// Turns any error into one line. Returns the exit status: 0, 1 for a failure, 2 for bad flags.
int run_app(const char* name, const char* description, const std::function<void(CLI::App&)>& body);

/// The MNIST that comes with the apps, found from the running program's own place.
std::filesystem::path bundled_mnist();

}  // namespace fwdgrad::apps
