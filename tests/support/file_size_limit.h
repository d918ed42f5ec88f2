// Stands in for a full disk.
#pragma once

#include <sys/resource.h>

#include <csignal>
#include <functional>
#include <memory>

#include "support/catch.h"

namespace fwdgrad::testing {

/// While `body` runs, no file can grow past `bytes`, in this process or in one that it starts.
inline void with_file_size_limit(rlim_t bytes, const std::function<void()>& body) {
  rlimit usual{};
  REQUIRE(getrlimit(RLIMIT_FSIZE, &usual) == 0);
  const rlimit tight{.rlim_cur = bytes, .rlim_max = usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  const auto restore = [&](const rlimit* limit) {
    setrlimit(RLIMIT_FSIZE, limit);
    std::signal(SIGXFSZ, handler);
  };
  const std::unique_ptr<const rlimit, decltype(restore)> guard(&usual, restore);
  REQUIRE(setrlimit(RLIMIT_FSIZE, &tight) == 0);
  body();
}

}  // namespace fwdgrad::testing
