// Scratch files for tests.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>
#include <string_view>
#include <vector>

#include "support/catch.h"

namespace fwdgrad::testing {

namespace fs = std::filesystem;

/// A new folder, removed with its contents at the end of the test.
class TemporaryFolder {
 public:
  TemporaryFolder() {
    std::string name = fs::temp_directory_path() / "fwdgrad-XXXXXX";
    REQUIRE(mkdtemp(name.data()) != nullptr);
    path_ = name;
  }
  ~TemporaryFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;

  [[nodiscard]] const fs::path& path() const { return path_; }
  fs::path operator/(std::string_view name) const { return path_ / name; }

 private:
  fs::path path_;
};

inline void write_file(const fs::path& path, std::string_view bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

inline std::string read_file(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  REQUIRE(file.is_open());
  return {std::istreambuf_iterator<char>(file), {}};
}

inline std::string idx_bytes(const std::vector<uint32_t>& shape, std::string_view values) {
  std::string bytes{0, 0, 8, static_cast<char>(shape.size())};
  for (const uint32_t extent : shape) {
    for (const int shift : {24, 16, 8, 0}) {
      bytes += static_cast<char>(extent >> shift);
    }
  }
  return bytes.append(values);
}

/// Writes a data set of five training and two test images, of 2 by 2 pixels, in three classes.
inline void write_tiny_dataset(const fs::path& folder) {
  fs::create_directories(folder);
  write_file(folder / "train-images-idx3-ubyte", idx_bytes({5, 2, 2}, "abcdefghijklmnopqrst"));
  write_file(folder / "train-labels-idx1-ubyte", idx_bytes({5}, std::string{0, 1, 2, 1, 0}));
  write_file(folder / "t10k-images-idx3-ubyte", idx_bytes({2, 2, 2}, "uvwxyzAB"));
  write_file(folder / "t10k-labels-idx1-ubyte", idx_bytes({2}, std::string{2, 0}));
}

}  // namespace fwdgrad::testing
