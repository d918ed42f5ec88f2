// Chooses where an app computes.
#pragma once

#include <c10/core/Device.h>

#include <CLI/CLI.hpp>
#include <string>

namespace fwdgrad::apps {

struct Hardware {
  /// `auto`, `cpu`, `cuda` or `cuda:N`.
  std::string device = "auto";
  /// 0 leaves LibTorch's default.
  int threads = 0;

  /// Sets the thread count, replaces `auto` and 0 by what they come to, and returns the device.
  /// Throws if there is no such device.
  c10::Device acquire();
};

/// Adds `--device` and `--threads`.
void add_hardware_flags(CLI::App& app, Hardware& hardware);

}  // namespace fwdgrad::apps
