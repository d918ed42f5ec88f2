#include "apps/support/training/archive_check.h"

#include <caffe2/serialize/inline_container.h>
#include <fmt/format.h>

#include <ranges>
#include <sstream>
#include <stdexcept>
#include <string>

#include "apps/support/memory.h"
#include "apps/support/report/file_contents.h"

namespace fwdgrad::apps {
namespace {

/// Reads a little-endian field. The offsets below are from sections 4.3.12 to 4.3.16 of the zip
/// format's APPNOTE.TXT.
uint64_t zip_field(std::string_view bytes, size_t offset, size_t size) {
  uint64_t value = 0;
  for (const unsigned char byte : bytes.substr(offset, size) | std::views::reverse) {
    value = (value << 8) | byte;
  }
  return value;
}

/// Returns the central directory, and all that follows it.
std::string_view zip_directory(std::string_view bytes) {
  const size_t end = bytes.rfind("PK\5\6");
  const bool zip64 = end >= 20 && bytes.substr(end - 20).starts_with("PK\6\7");
  return bytes.substr(zip64 ? zip_field(bytes, zip_field(bytes, end - 12, 8) + 48, 8)
                            : zip_field(bytes, end + 16, 4));
}

}  // namespace

void check_archive(std::string_view bytes) {
  std::istringstream stream{std::string(bytes)};
  try {
    // LibTorch's reader unpacks the records, but does not tell their CRCs.
    caffe2::serialize::PyTorchStreamReader reader(&stream);
    for (auto entry = zip_directory(bytes); entry.starts_with("PK\1\2");) {
      const auto path = entry.substr(46, zip_field(entry, 28, 2));
      const std::string name(path.substr(path.find('/') + 1));
      if (!path.ends_with('/')) {
        const auto [data, size] = reader.getRecord(name);
        if (checksum_of({static_cast<const char*>(data.get()), size}) != zip_field(entry, 16, 4)) {
          throw std::runtime_error(
              fmt::format("it is damaged: its record {:?} fails its CRC", name));
        }
      }
      entry = entry.substr(46 + path.size() + zip_field(entry, 30, 2) + zip_field(entry, 32, 2));
    }
  } catch (const c10::Error& error) {
    if (is_out_of_memory(error)) {
      throw;
    }
    throw std::runtime_error("it is damaged, cut short, or not an archive of LibTorch's");
  }
}

}  // namespace fwdgrad::apps
