#include <algorithm>
#include <functional>
#include <numeric>

#include "apps/support/datasets/idx.h"
#include "fuzzing.h"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace fwdgrad::apps;
  using namespace fwdgrad::testing;
  const std::span bytes(data, size);
  read_or_refuse(bytes, [&](const auto& path) {
    const auto [shape, values] = read_idx(path);
    require(std::ssize(values) ==
            std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies()));
    const bool plain = bytes[0] == 0;
    require(!plain || std::ranges::equal(values, bytes.subspan(4 * (1 + shape.size()))));
  });
  read_or_refuse(bytes, [](const auto& path) {
    const auto labels = read_idx_labels(path);
    require(!labels.empty() && std::ranges::min(labels) >= 0 &&
            std::ranges::max(labels) <= kMaxLabel);
  });
  return 0;
}
