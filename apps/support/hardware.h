// Chooses where an app computes.
#pragma once

#include <c10/core/Device.h>

#include <CLI/CLI.hpp>
#include <string>

#include "fwdgrad/distributed/communicator.h"

namespace fwdgrad::apps {

struct Hardware {
  /// `auto`, `cpu`, `cuda` or `cuda:N`.
  std::string device = "auto";
  /// 0 leaves LibTorch's default.
  int threads = 0;

  /// Sets the thread count, replaces `auto` and 0 by what they come to, and returns the device.
  /// Throws if there is no such device.
  c10::Device acquire();

  /// The same for one of several ranks, which must all call it. Those on one machine share out its
  /// GPUs, unless one is named. With `threads` 0 they share out its cores too, but take no more
  /// than `usual_threads` each, unless that is 0.
  c10::Device acquire(Communicator& ranks, int usual_threads = 0);
};

/// Adds `--device` and `--threads`.
void add_hardware_flags(CLI::App& app, Hardware& hardware);

}  // namespace fwdgrad::apps
