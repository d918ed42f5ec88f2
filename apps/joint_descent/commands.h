// The experiments of joint_descent. Each adds its flags to `app`, parses them and runs.
#pragma once

#include <CLI/CLI.hpp>
#include <cstdint>
#include <string>

namespace fwdgrad::apps {

/// The version of the files that joint_descent writes. docs/formats.md describes them.
inline constexpr int kJointFormatVersion = 1;

/// Adds `--config`, `--seed` and `--out`.
void add_joint_flags(CLI::App& app, uint64_t& seed, std::string& out);

void run_sphere(CLI::App& app, int argc, char** argv);
void run_mnist(CLI::App& app, int argc, char** argv);

}  // namespace fwdgrad::apps
