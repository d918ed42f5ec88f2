#include "fwdgrad/datasets/idx.h"

#include <fmt/format.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <memory>
#include <span>
#include <stdexcept>
#include <system_error>

namespace fwdgrad::detail {
namespace {

constexpr uint8_t kUnsignedByte = 0x08;
/// Memory follows what has been read, so a false header cannot cause a large allocation.
constexpr int64_t kReadBytes = 1 << 20;

class Reader {
 public:
  explicit Reader(const std::filesystem::path& path)
      : path_(path), file_(gzopen(path.c_str(), "rb"), gzclose) {
    if (!file_) {
      fail(std::generic_category().message(errno));
    }
  }

  [[noreturn]] void fail(std::string_view cause) const {
    throw std::runtime_error(fmt::format("cannot read {:?}: {}", path_.string(), cause));
  }

  /// Returns whether the file had enough left to fill `bytes`.
  bool try_read(std::span<uint8_t> bytes) {
    const int count = gzread(file_.get(), bytes.data(), static_cast<unsigned>(bytes.size()));
    int status = Z_OK;
    gzerror(file_.get(), &status);
    if (status == Z_ERRNO) {
      fail(std::generic_category().message(errno));
    }
    if (status != Z_OK) {
      fail(status == Z_BUF_ERROR ? "it is truncated" : "its compressed data is damaged");
    }
    return count == std::ssize(bytes);
  }

  void read(std::span<uint8_t> bytes) {
    if (!try_read(bytes)) {
      fail("it is truncated");
    }
  }

 private:
  std::filesystem::path path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
};

}  // namespace

IdxArray read_idx(const std::filesystem::path& path) {
  Reader reader(path);
  std::array<uint8_t, 4> word{};
  reader.read(word);
  if (word[0] != 0 || word[1] != 0 || word[3] == 0) {
    reader.fail("it is not an IDX file");
  }
  if (word[2] != kUnsignedByte) {
    reader.fail(fmt::format("its values have IDX type {:#04x}, not unsigned bytes", word[2]));
  }

  IdxArray array{.shape = std::vector<int64_t>(word[3]), .values = {}};
  int64_t size = 1;
  for (auto& extent : array.shape) {
    reader.read(word);
    for (const uint8_t byte : word) {
      extent = (extent << 8) | byte;
    }
    if (extent == 0) {
      reader.fail("it holds no values");
    }
    if (extent > kMaxIdxValues / size) {
      reader.fail(fmt::format("its header claims more than the limit of {} values", kMaxIdxValues));
    }
    size *= extent;
  }

  while (std::ssize(array.values) < size) {
    const int64_t count = std::min(kReadBytes, size - std::ssize(array.values));
    array.values.resize(array.values.size() + count);
    reader.read(std::span(array.values).last(count));
  }
  // Reaching the end also makes zlib verify the checksum.
  if (reader.try_read(std::span(word).first(1))) {
    reader.fail("it holds more values than its header says");
  }
  return array;
}

}  // namespace fwdgrad::detail
