// Files that hold results.
#pragma once

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string_view>

namespace fwdgrad::apps {

/// A file that only grows. Any failure throws, naming the file.
class OutputFile {
 public:
  enum class Mode : uint8_t { kNew, kExtend };

  /// `kNew` throws if the file exists.
  explicit OutputFile(std::filesystem::path path, Mode mode = Mode::kNew);

  /// Writes `text` through to the operating system, so that it outlives an interrupted program. If
  /// that fails, as on a full disk, none of it stays.
  void append(std::string_view text);

  /// Waits until the text is on the disk, so that it outlives a power cut too.
  void sync();

 private:
  [[noreturn]] void fail(int error) const;

  std::filesystem::path path_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_;
};

/// Takes a file's next bytes and returns their number. It never throws, as LibTorch's archives
/// write from their destructors.
using ByteSink = std::function<size_t(const void*, size_t)>;

/// Gives `path` the bytes that `write` produces. Whatever fails, and whenever the program is
/// killed, the file is either as it was or whole.
void replace_file(const std::filesystem::path& path,
                  const std::function<void(const ByteSink&)>& write);
void replace_file(const std::filesystem::path& path, std::string_view text);

/// Removes `path`, and any part of a new one that a killed `replace_file` left.
void remove_file(const std::filesystem::path& path);

/// Creates `folder` if need be. Throws if that fails, or if it already holds one of `names`.
void prepare_output_folder(const std::filesystem::path& folder,
                           std::span<const std::string_view> names);

/// Keeps other processes out of a folder, until it is destroyed or this process ends in any way.
class FolderLock {
 public:
  /// Creates `folder` if need be. Throws if another process holds it.
  explicit FolderLock(const std::filesystem::path& folder);

 private:
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> folder_{nullptr, std::fclose};
};

}  // namespace fwdgrad::apps
