// A user's own model, from a TorchScript file.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "apps/support/training/network.h"

namespace fwdgrad::apps {

class ScriptModel {
 public:
  /// Reads the file once, and finds out whether it takes images flat or as `[N, 1, rows, columns]`.
  /// Throws one line unless it gives a logit for each class, and can be evaluated and resumed.
  ScriptModel(const std::filesystem::path& path, const std::vector<int64_t>& image_shape,
              int64_t classes, at::Device device);

  /// Returns a new copy, with the file's weights, in training mode.
  [[nodiscard]] Network build() const { return build_for(input_shape_); }

  [[nodiscard]] uint32_t checksum() const;

  /// Whether it has dropout or BatchNorm that a trace has fixed in evaluation mode.
  [[nodiscard]] bool ignores_training_mode() const { return ignores_training_mode_; }

 private:
  [[nodiscard]] Network build_for(const std::vector<int64_t>& input_shape) const;
  void choose_input_shape(const std::vector<int64_t>& image_shape, int64_t classes);
  void check_modes();

  std::string bytes_;
  at::Device device_;
  /// With -1 for the examples.
  std::vector<int64_t> input_shape_;
  /// A few images to try it on.
  at::Tensor samples_;
  bool ignores_training_mode_ = false;
};

}  // namespace fwdgrad::apps
