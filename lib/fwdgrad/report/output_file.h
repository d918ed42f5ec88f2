// Files that hold results.
#pragma once

#include <cstdio>
#include <filesystem>
#include <memory>
#include <span>
#include <string_view>

namespace fwdgrad::detail {

/// A new text file. It never replaces one that exists, and any failure throws, naming the file.
class OutputFile {
 public:
  explicit OutputFile(std::filesystem::path path);

  /// Writes `text` through to the operating system, so that it outlives an interrupted program.
  void append(std::string_view text);

 private:
  [[noreturn]] void fail() const;

  std::filesystem::path path_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_;
};

/// Creates `folder` if need be. Throws if that fails, or if it already holds one of `names`.
void prepare_output_folder(const std::filesystem::path& folder,
                           std::span<const std::string_view> names);

}  // namespace fwdgrad::detail
