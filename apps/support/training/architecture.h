// The kind of network that a sweep trains: a perceptron, a CNN or a user's own.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "apps/support/training/network.h"
#include "apps/support/training/script_model.h"
#include "apps/support/training/settings.h"
#include "fwdgrad/estimator/method_options.h"

namespace fwdgrad::apps {

class Architecture {
 public:
  /// Throws if the protocol's model does not fit such images.
  Architecture(const Protocol& protocol, std::vector<int64_t> image_shape, int64_t classes,
               at::Device device);

  /// Returns a new network in training mode. A model from a file takes neither argument.
  [[nodiscard]] Network build(int64_t width, uint64_t seed) const;

  /// Allocates nothing, so it can tell of a network too large to build.
  [[nodiscard]] ModelSize size(int64_t width) const;

  /// Null for a built-in model.
  [[nodiscard]] const ScriptModel* script() const { return script_ ? &*script_ : nullptr; }

 private:
  /// Of each layer of a built-in model: `[outputs, inputs]`, and then any kernel's size.
  [[nodiscard]] std::vector<std::vector<int64_t>> weight_shapes(int64_t width) const;
  [[nodiscard]] Network perceptron(int64_t width, uint64_t seed) const;
  [[nodiscard]] Network cnn(int64_t width, uint64_t seed) const;

  bool convolutional_;
  int64_t depth_;
  std::vector<int64_t> image_shape_;
  int64_t classes_;
  at::Device device_;
  std::optional<ScriptModel> script_;
  ModelSize script_size_ = ModelSize(0, 0);
};

}  // namespace fwdgrad::apps
