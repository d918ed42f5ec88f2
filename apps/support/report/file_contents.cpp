#include "apps/support/report/file_contents.h"

#include <fmt/format.h>
#include <zlib.h>

#include <cerrno>
#include <fstream>
#include <system_error>

namespace fwdgrad::apps {

std::string read_bytes(const std::filesystem::path& path) {
  std::error_code error;
  const auto size = std::filesystem::file_size(path, error);
  std::string bytes(error ? 0 : size, '\0');
  if (error || !std::ifstream(path, std::ios::binary).read(bytes.data(), std::ssize(bytes))) {
    throw std::system_error(error ? error : std::error_code(errno, std::generic_category()),
                            fmt::format("cannot read {:?}", path.string()));
  }
  return bytes;
}

uint32_t checksum_of(std::string_view bytes, uint32_t earlier) {
  return crc32_z(earlier, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

}  // namespace fwdgrad::apps
