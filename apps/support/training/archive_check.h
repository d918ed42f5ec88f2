// Finds damage in a file that LibTorch wrote. It is a zip archive with a CRC for each record, but
// LibTorch is built not to check them, and would load whatever numbers are there.
#pragma once

#include <string_view>

namespace fwdgrad::apps {

/// Throws if `bytes` are not an archive of LibTorch's, or if a record fails its CRC.
void check_archive(std::string_view bytes);

}  // namespace fwdgrad::apps
