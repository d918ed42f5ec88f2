#include "apps/support/datasets/idx.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <span>
#include <stdexcept>
#include <utility>

#include "apps/support/datasets/gzip_reader.h"

namespace fwdgrad::apps {
namespace {

constexpr uint8_t kIdxByte = 0x08;
constexpr uint8_t kIdxInteger = 0x0c;
constexpr int64_t kQmnistColumns = 8;

struct IdxHeader {
  std::vector<int64_t> shape;
  size_t value_bytes;
  int64_t total_bytes;
};

void read_exactly(GzipReader& file, std::span<uint8_t> bytes) {
  if (file.read(std::as_writable_bytes(bytes)) != bytes.size()) {
    file.fail("it is truncated");
  }
}

uint32_t from_big_endian(std::span<const uint8_t> bytes) {
  uint32_t value = 0;
  for (const uint8_t byte : bytes) {
    value = (value << 8U) | byte;
  }
  return value;
}

IdxHeader read_idx_header(GzipReader& file) {
  std::array<uint8_t, 4> word{};
  read_exactly(file, word);
  if (word[0] != 0 || word[1] != 0 || word[3] == 0) {
    file.fail(std::ranges::count(word, '<') > 0 ? "it looks like a web page, not an IDX file"
                                                : "it is not an IDX file");
  }
  const uint8_t type = word[2];
  if (type != kIdxByte && type != kIdxInteger) {
    file.fail(fmt::format("its values have IDX type {:#04x}, not unsigned bytes", type));
  }

  const uint8_t value_bytes = type == kIdxByte ? 1 : 4;
  IdxHeader header{.shape = std::vector<int64_t>(word[3]),
                   .value_bytes = value_bytes,
                   .total_bytes = value_bytes};
  for (auto& extent : header.shape) {
    read_exactly(file, word);
    extent = from_big_endian(word);
    if (extent == 0) {
      file.fail("it holds no values");
    }
    if (extent > kMaxIdxBytes / header.total_bytes) {
      file.fail(fmt::format("its header claims more than the limit of {} GiB", kMaxIdxBytes >> 30));
    }
    header.total_bytes *= extent;
  }
  return header;
}

/// Memory follows what has been read, so a false header cannot cause a large allocation.
std::vector<uint8_t> read_idx_body(GzipReader& file, size_t size) {
  std::vector<uint8_t> bytes;
  while (bytes.size() < size) {
    const size_t count = std::min(GzipReader::kBlockBytes, size - bytes.size());
    bytes.resize(bytes.size() + count);
    read_exactly(file, std::span(bytes).last(count));
  }
  // Reaching the end also makes zlib verify the checksum.
  if (std::array<std::byte, 1> more{}; file.read(more) > 0) {
    file.fail("it holds more values than its header says");
  }
  return bytes;
}

}  // namespace

IdxArray read_idx(const std::filesystem::path& path) {
  GzipReader file(path);
  const auto header = read_idx_header(file);
  if (header.value_bytes != 1) {
    file.fail("its values are 32-bit integers, not unsigned bytes");
  }
  return {.shape = header.shape, .values = read_idx_body(file, header.total_bytes)};
}

std::vector<int32_t> read_idx_labels(const std::filesystem::path& path) {
  GzipReader file(path);
  const auto [shape, value_bytes, total_bytes] = read_idx_header(file);
  const int64_t columns = shape.size() == 1 ? 1 : shape[1];
  // Other tables, such as one-hot labels, do not have the class first.
  if (shape.size() > 2 || (columns != 1 && (columns != kQmnistColumns || value_bytes == 1))) {
    file.fail(fmt::format("it has shape {}, which is not one label for each image", shape));
  }
  const auto bytes = read_idx_body(file, total_bytes);
  std::vector<int32_t> labels(shape[0]);
  for (size_t row = 0; row < labels.size(); ++row) {
    labels[row] = static_cast<int32_t>(
        from_big_endian(std::span(bytes).subspan(row * columns * value_bytes, value_bytes)));
    if (labels[row] < 0 || labels[row] > kMaxLabel) {
      file.fail(fmt::format("label number {} is {}, but must be from 0 to {}", row + 1, labels[row],
                            kMaxLabel));
    }
  }
  return labels;
}

LabelledImages read_idx_images(const std::filesystem::path& images,
                               const std::filesystem::path& labels) {
  auto array = read_idx(images);
  auto list = read_idx_labels(labels);
  if (array.shape.size() < 2 || array.shape[0] != std::ssize(list)) {
    throw std::runtime_error(fmt::format(
        "{:?} has shape {} and {:?} has {} labels, which is not one label for each image",
        images.string(), array.shape, labels.string(), list.size()));
  }
  return {.shape = {array.shape.begin() + 1, array.shape.end()},
          .pixels = std::move(array.values),
          .labels = std::move(list)};
}

}  // namespace fwdgrad::apps
