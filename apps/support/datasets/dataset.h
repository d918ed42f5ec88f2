// Labelled images, as MNIST has them.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>
#include <vector>

namespace fwdgrad::apps {

struct Examples {
  /// uint8, `[examples, pixels]`.
  at::Tensor images;
  /// int64, `[examples]`.
  at::Tensor labels;

  [[nodiscard]] int64_t size() const { return labels.size(0); }
};

struct Dataset {
  Examples train;
  Examples test;
  /// One more than the largest label.
  int64_t classes = 0;
  /// Of one image, such as {28, 28}.
  std::vector<int64_t> image_shape{};
  /// The file of training images.
  std::filesystem::path source{};

  [[nodiscard]] int64_t pixels() const { return train.images.size(1); }
};

/// Loads the IDX or CSV files in or below `folder` onto `device`. To pick one of several data sets,
/// add its name to the folder, as in `downloads/emnist-letters`. See docs/data.md.
Dataset load_dataset(const std::filesystem::path& folder, at::Device device);

/// Returns images as the network takes them: float32, divided by 255.
inline at::Tensor to_inputs(const at::Tensor& images) { return images.to(at::kFloat).div_(255); }

}  // namespace fwdgrad::apps
