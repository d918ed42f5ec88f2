// A file that may be gzipped, whatever its name says. Every error names the file.
#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string_view>

struct gzFile_s;  // NOLINT(readability-identifier-naming): zlib's name.

namespace fwdgrad::apps {

[[noreturn]] void refuse_file(const std::filesystem::path& path, std::string_view cause);

class GzipReader {
 public:
  /// A good amount to read at a time.
  static constexpr size_t kBlockBytes = 1 << 16;

  explicit GzipReader(const std::filesystem::path& path);

  /// Returns the number of bytes read, which falls short only at the end of the file.
  size_t read(std::span<std::byte> bytes);

  [[noreturn]] void fail(std::string_view cause) const { refuse_file(path_, cause); }

 private:
  std::filesystem::path path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile_s*)> file_;
};

}  // namespace fwdgrad::apps
