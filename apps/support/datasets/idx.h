// The IDX format of MNIST: two zero bytes, a type code, the number of dimensions, each dimension as
// a big-endian 32-bit number, then the values.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "apps/support/datasets/labelled_images.h"

namespace fwdgrad::apps {

/// A file that claims more bytes than this is refused from its header. MNIST has 47 million.
inline constexpr int64_t kMaxIdxBytes = int64_t{1} << 33;

struct IdxArray {
  std::vector<int64_t> shape;
  std::vector<uint8_t> values;
};

/// Reads an array of unsigned bytes, gzipped or plain. Any fault throws an error naming the file.
IdxArray read_idx(const std::filesystem::path& path);

/// Reads a list of bytes or 32-bit integers, or the first of QMNIST's eight columns of integers.
std::vector<int32_t> read_idx_labels(const std::filesystem::path& path);

LabelledImages read_idx_images(const std::filesystem::path& images,
                               const std::filesystem::path& labels);

}  // namespace fwdgrad::apps
