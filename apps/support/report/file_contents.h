// Reads files whole, and tells whether they have changed.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace fwdgrad::apps {

/// Throws, naming the file, if it cannot be read.
std::string read_bytes(const std::filesystem::path& path);

/// CRC-32. Given the checksum of some `earlier` bytes, returns that of both together.
uint32_t checksum_of(std::string_view bytes, uint32_t earlier = 0);

}  // namespace fwdgrad::apps
