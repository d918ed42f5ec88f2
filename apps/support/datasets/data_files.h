// Finds data sets by the names of their files, in the layouts that downloads and torchvision leave.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace fwdgrad::apps {

/// The search goes this many folders down, and gives up after this many files and folders.
inline constexpr int kMaxSearchDepth = 4;
inline constexpr int kMaxSearchEntries = 100'000;

/// A path is empty if the file is missing. CSV has no separate file of labels.
struct ExampleFiles {
  std::filesystem::path images{};
  std::filesystem::path labels{};
};

struct DataFiles {
  std::filesystem::path folder{};
  /// What the files' names start with, in lower case: "emnist-letters", or nothing for MNIST.
  std::string name{};
  bool csv = false;
  ExampleFiles train{};
  ExampleFiles test{};

  /// Returns the usual names of the files that are missing.
  [[nodiscard]] std::vector<std::string> missing() const;
  /// Returns a path for which `find_data_files` gives this data set alone.
  [[nodiscard]] std::filesystem::path selector() const;
};

/// Returns the data sets that `path` may mean, at least one, with IDX before CSV. `path` is a
/// folder to search, a folder and a data set's name, or one of a data set's files.
std::vector<DataFiles> find_data_files(const std::filesystem::path& path);

}  // namespace fwdgrad::apps
