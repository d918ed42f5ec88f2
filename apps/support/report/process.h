// Runs other programs.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace fwdgrad::apps {

struct ProcessResult {
  bool succeeded = false;
  /// Standard output and standard error together.
  std::string output;
};

/// Runs `command` in `folder`, with no shell and no input, and waits for it. A program named
/// without a slash is looked up on PATH. Throws `std::system_error` if it cannot be started.
ProcessResult run_process(std::vector<std::string> command, const std::filesystem::path& folder);

}  // namespace fwdgrad::apps
