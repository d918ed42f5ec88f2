// What the libFuzzer targets share. `.ci/fuzz` builds and runs them.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>

namespace fwdgrad::testing {

inline void require(bool condition) {
  if (!condition) {
    std::abort();
  }
}

/// Calls `read` with the path of a file that holds `bytes`. It may refuse the file, by name.
template <typename Read>
void read_or_refuse(std::span<const uint8_t> bytes, const Read& read) {
  static const int file = memfd_create("sample", 0);
  static const std::string path = "/proc/self/fd/" + std::to_string(file);
  require(ftruncate(file, 0) == 0);
  require(std::cmp_equal(pwrite(file, bytes.data(), bytes.size(), 0), bytes.size()));
  try {
    read(path);
  } catch (const std::runtime_error& error) {
    require(std::string(error.what()).find(path) != std::string::npos);
  }
}

}  // namespace fwdgrad::testing
