// What the readers of every format return.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace fwdgrad::apps {

/// A label sets the size of the network's last layer, so an absurd one is refused.
inline constexpr int32_t kMaxLabel = 65535;

struct LabelledImages {
  /// Of one image.
  std::vector<int64_t> shape{};
  /// Image after image.
  std::vector<uint8_t> pixels{};
  /// One for each image, and at least one.
  std::vector<int32_t> labels{};
  /// Of the pixels, if a header gives them.
  std::vector<std::string> names{};

  [[nodiscard]] int64_t pixels_each() const { return std::ssize(pixels) / std::ssize(labels); }
};

}  // namespace fwdgrad::apps
