// Images in a CSV file: a row for each, with its label and then its pixels from 0 to 255.
#pragma once

#include <cstdint>
#include <filesystem>

#include "apps/support/datasets/labelled_images.h"

namespace fwdgrad::apps {

/// MNIST's training set is 110 MB of text, in lines of 2 kB.
inline constexpr uint64_t kMaxCsvBytes = uint64_t{1} << 34;
inline constexpr uint64_t kMaxCsvLineBytes = uint64_t{1} << 24;

/// Reads a gzipped or plain file, in any form that docs/data.md lists. Any fault throws an error
/// naming the file and the line.
LabelledImages read_csv_images(const std::filesystem::path& path);

}  // namespace fwdgrad::apps
