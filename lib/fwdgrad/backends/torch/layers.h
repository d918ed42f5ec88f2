// Finds the linear layers and convolutions that a closure runs, and adds offsets to their outputs.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "fwdgrad/backends/torch/interposer.h"

namespace fwdgrad::detail {

/// One use of a layer. A layer that runs twice has two.
struct LayerUse {
  /// Of a convolution, each for rows and then columns.
  struct Window {
    std::vector<int64_t> size;
    std::vector<int64_t> stride;
    std::vector<int64_t> dilation;
    /// Left, right, top and bottom.
    std::vector<int64_t> padding;
    int64_t groups = 1;
  };

  /// Counts the closure's matrix products and convolutions, whether or not they are layers.
  int64_t product = 0;
  /// Places in the list of parameters.
  size_t weight = 0;
  std::optional<size_t> bias{};
  std::optional<Window> window{};
  at::Tensor input;
  at::Tensor output;
  /// Whether the output goes into a ReLU, and nowhere else.
  bool rectified = false;

  /// Given `delta`, in the output's shape, its products with the inputs that each weight met.
  [[nodiscard]] at::Tensor weight_gradient(const at::Tensor& delta) const;
  [[nodiscard]] at::Tensor bias_gradient(const at::Tensor& delta) const;
};

/// Knows the latest run that it followed.
class LayerFinder final : public Tap {
 public:
  explicit LayerFinder(at::TensorList parameters) : parameters_(parameters) {}

  void start() override;
  /// Lets go of the run's tensors, which would otherwise look as if the closure had kept them.
  void finish() override { known_.clear(); }
  void see(const Call& call) override;

  [[nodiscard]] const std::vector<LayerUse>& uses() const { return uses_; }
  [[nodiscard]] int64_t products() const { return products_; }

  /// Whether the parameter in this place reaches the loss other than as a layer's weight or bias.
  [[nodiscard]] bool used_elsewhere(size_t parameter) const { return elsewhere_[parameter]; }

 private:
  enum class Role : uint8_t { kParameter, kTransposed, kOutput };

  struct Known {
    /// Held, so that no later tensor takes its address.
    at::Tensor tensor;
    Role role;
    /// In the parameters, or for an output in `uses_`.
    size_t index;
    bool read = false;
  };

  Known* find(const c10::IValue& value, Role role);
  void remember(const at::Tensor& tensor, Role role, size_t index);
  bool take_layer(const Call& call);
  bool take_late_bias(const Call& call);
  void note_read(const at::Tensor& tensor, std::string_view by);

  at::TensorList parameters_;
  std::unordered_map<const c10::TensorImpl*, Known> known_;
  std::vector<LayerUse> uses_;
  std::vector<bool> elsewhere_;
  int64_t products_ = 0;
};

/// Adds each of `offsets`, or its stand-in, to the output of the use in the same place. Throws if a
/// run meets other layers than the finder did.
class OffsetAdder final : public Tap {
 public:
  OffsetAdder(const LayerFinder& finder, at::TensorList parameters, at::TensorList offsets)
      : finder_(finder), parameters_(parameters), offsets_(offsets) {}

  void start() override;
  void finish() override;
  void see(const Call& call) override;

 private:
  const LayerFinder& finder_;
  at::TensorList parameters_;
  at::TensorList offsets_;
  int64_t products_ = 0;
  size_t next_ = 0;
  /// What this run has taken as a weight, or transposed.
  std::unordered_set<const c10::TensorImpl*> read_;
};

}  // namespace fwdgrad::detail
