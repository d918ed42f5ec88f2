#include "apps/support/datasets/csv_images.h"
#include "fuzzing.h"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace fwdgrad::testing;
  read_or_refuse({data, size}, [](const auto& path) {
    const auto [shape, pixels, labels, names] = fwdgrad::apps::read_csv_images(path);
    const int64_t each = shape.size() == 1 ? shape[0] : shape[0] * shape[1];
    require(!pixels.empty() && std::ssize(pixels) == each * std::ssize(labels));
    require(names.empty() || std::ssize(names) == each);
  });
  return 0;
}
