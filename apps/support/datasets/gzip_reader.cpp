#include "apps/support/datasets/gzip_reader.h"

#include <fmt/format.h>
#include <zlib.h>

#include <cerrno>
#include <stdexcept>
#include <system_error>

namespace fwdgrad::apps {

void refuse_file(const std::filesystem::path& path, std::string_view cause) {
  throw std::runtime_error(fmt::format("cannot read {:?}: {}", path.string(), cause));
}

GzipReader::GzipReader(const std::filesystem::path& path)
    : path_(path), file_(gzopen(path.c_str(), "rb"), gzclose) {
  if (!file_) {
    fail(std::generic_category().message(errno));
  }
}

size_t GzipReader::read(std::span<std::byte> bytes) {
  const int count = gzread(file_.get(), bytes.data(), static_cast<unsigned>(bytes.size()));
  int status = Z_OK;
  gzerror(file_.get(), &status);
  if (status == Z_ERRNO) {
    fail(std::generic_category().message(errno));
  }
  if (status != Z_OK) {
    fail(status == Z_BUF_ERROR ? "it is truncated" : "its compressed data is damaged");
  }
  return count;
}

}  // namespace fwdgrad::apps
