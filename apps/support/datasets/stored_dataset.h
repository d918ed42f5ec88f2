// A whole data set, found, read and checked, before any of it is a tensor.
#pragma once

#include <cstdint>
#include <filesystem>

#include "apps/support/datasets/labelled_images.h"

namespace fwdgrad::apps {

struct StoredDataset {
  LabelledImages train;
  LabelledImages test;
  /// One more than the largest label.
  int64_t classes = 0;
  /// The file of training images.
  std::filesystem::path source{};
};

/// Reads the data set at `path`, which is as for `find_data_files`. Throws if there are several.
StoredDataset read_dataset(const std::filesystem::path& path);

}  // namespace fwdgrad::apps
