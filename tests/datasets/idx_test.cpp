#include "fwdgrad/datasets/idx.h"

#include <zlib.h>

#include "support/files.h"

namespace fwdgrad::testing {
namespace {

std::string gzipped(std::string_view bytes) {
  const TemporaryFolder folder;
  gzFile file = gzopen((folder / "file").c_str(), "wb");
  gzwrite(file, bytes.data(), static_cast<unsigned>(bytes.size()));
  gzclose(file);
  return read_file(folder / "file");
}

detail::IdxArray read_as_file(std::string_view bytes) {
  const TemporaryFolder folder;
  write_file(folder / "sample.gz", bytes);
  return detail::read_idx(folder / "sample.gz");
}

}  // namespace

TEST_CASE("Plain and gzipped IDX files give the same array", "[idx]") {
  const auto plain = idx_bytes({2, 3}, "abcde\xff");
  const auto array = read_as_file(GENERATE(true, false) ? plain : gzipped(plain));
  REQUIRE(array.shape == std::vector<int64_t>{2, 3});
  REQUIRE(array.values == std::vector<uint8_t>{'a', 'b', 'c', 'd', 'e', 255});
}

TEST_CASE("A faulty IDX file is refused with its name and the cause", "[idx]") {
  const auto require_fault = [](std::string_view bytes, const std::string& cause) {
    REQUIRE_THROWS_WITH(read_as_file(bytes),
                        ContainsSubstring("sample.gz") && ContainsSubstring(cause));
  };
  const auto good = idx_bytes({2, 3}, "abcdef");
  const auto packed = gzipped(good);
  require_fault("", "truncated");
  require_fault(good.substr(0, good.size() - 1), "truncated");
  require_fault(packed.substr(0, packed.size() - 12), "truncated");
  require_fault(good + "g", "more values than its header says");
  require_fault("<html>404</html>", "not an IDX file");
  require_fault(idx_bytes({0, 3}, ""), "no values");
  require_fault(idx_bytes({1U << 31, 28, 28}, "abc"), "limit");
  require_fault(idx_bytes({1U << 31}, "abc"), "truncated");
  require_fault(std::string(good).replace(2, 1, "\x0d"), "type 0x0d");

  auto damaged = packed;
  damaged[damaged.size() - 6] ^= 1;  // In the checksum.
  require_fault(damaged, "damaged");
}

}  // namespace fwdgrad::testing
