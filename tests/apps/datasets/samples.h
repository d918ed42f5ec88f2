// The bytes of data files, for the tests of their readers.
#pragma once

#include <zlib.h>

#include "support/files.h"

namespace fwdgrad::testing {

inline std::string gzipped(std::string_view bytes) {
  const TemporaryFolder folder;
  gzFile file = gzopen((folder / "file").c_str(), "wb");
  gzwrite(file, bytes.data(), static_cast<unsigned>(bytes.size()));
  gzclose(file);
  return read_file(folder / "file");
}

inline std::string idx_integers(const std::vector<uint32_t>& shape,
                                const std::vector<int32_t>& values) {
  // Values are written just as the extents of a header are.
  const auto body = idx_bytes({values.begin(), values.end()}, "").substr(4);
  return idx_bytes(shape, body).replace(2, 1, "\x0c");
}

}  // namespace fwdgrad::testing
