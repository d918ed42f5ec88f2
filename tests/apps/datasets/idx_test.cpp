#include "apps/support/datasets/idx.h"

#include "apps/datasets/samples.h"

namespace fwdgrad::testing {
namespace {

apps::IdxArray read_as_file(std::string_view bytes) {
  const TemporaryFolder folder;
  write_file(folder / "sample.gz", bytes);
  return apps::read_idx(folder / "sample.gz");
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
  require_fault("<html>404</html>", "web page, not an IDX file");
  require_fault("5,0,0,255", "not an IDX file");
  require_fault(idx_integers({1}, {7}), "32-bit integers");
  require_fault(idx_bytes({0, 3}, ""), "no values");
  require_fault(idx_bytes({1U << 31, 28, 28}, "abc"), "limit");
  require_fault(idx_bytes({1U << 31}, "abc"), "truncated");
  require_fault(std::string(good).replace(2, 1, "\x0d"), "type 0x0d");

  auto damaged = packed;
  damaged[damaged.size() - 6] ^= 1;  // In the checksum.
  require_fault(damaged, "damaged");
}

TEST_CASE("IDX labels are bytes, integers, or the first of QMNIST's columns", "[idx]") {
  const TemporaryFolder folder;
  const auto read = [&](std::string_view bytes) {
    write_file(folder / "labels", bytes);
    return apps::read_idx_labels(folder / "labels");
  };
  REQUIRE(read(idx_bytes({2}, "\x07\xff")) == std::vector{7, 255});
  REQUIRE(read(idx_bytes({2, 1}, "\x07\xff")) == std::vector{7, 255});
  REQUIRE(read(idx_integers({2}, {7, 300})) == std::vector{7, 300});
  REQUIRE(read(idx_integers({2, 8}, {7, 4, 2578, 69, 37, 279260, 0, 0,  //
                                     2, 4, 2359, 55, 32, 253328, 0, 0})) == std::vector{7, 2});

  REQUIRE_THROWS_WITH(read(idx_integers({2}, {1, -1})), ContainsSubstring("number 2 is -1"));
  REQUIRE_THROWS_WITH(read(idx_integers({1}, {2000000000})), ContainsSubstring("0 to 65535"));
  REQUIRE_THROWS_WITH(read(idx_integers({1U << 31, 8}, {})), ContainsSubstring("limit of 8 GiB"));
  const auto one_hot = idx_bytes({1, 3}, std::string{0, 1, 0});
  REQUIRE_THROWS_WITH(read(one_hot), ContainsSubstring("shape [1, 3]"));
}

}  // namespace fwdgrad::testing
