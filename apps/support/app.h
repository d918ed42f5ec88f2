// How every app starts and ends.
#pragma once

#include <CLI/CLI.hpp>
#include <filesystem>
#include <functional>
#include <string>

namespace fwdgrad::apps {

/// Sets up logging and `--version`, and calls `body` to add flags, parse them and do the work.
/// Turns any error into one line, and a failed write to standard output is one. Returns the exit
/// status: 0, 1 for a failure, 2 for bad flags.
int run_app(const char* name, const char* description, const std::function<void(CLI::App&)>& body);

/// The MNIST that comes with the apps, found from the running program's own place.
std::filesystem::path bundled_mnist();

/// Returns `chosen`, or if that is empty, a name in results/ that starts with `stem` and is free.
std::filesystem::path output_folder(const std::string& chosen, const char* stem);

void warn_if_no_gnuplot();

}  // namespace fwdgrad::apps
