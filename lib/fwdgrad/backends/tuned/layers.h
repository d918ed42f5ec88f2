// To perturb activations: finds the layers that a closure runs, and adds offsets to their outputs.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "fwdgrad/backends/torch/interposer.h"
#include "fwdgrad/backends/tuned/layer_call.h"

namespace fwdgrad::detail {

/// One use of a layer. A layer that runs twice has two.
struct LayerUse {
  /// Counts the closure's matrix products, convolutions and lookups, whether or not they are
  /// layers.
  int64_t product = 0;
  Layer layer;
  WeightPart weight;
  /// A place in the list of parameters.
  std::optional<size_t> bias{};
  /// Whether it is called as `nn::Linear` or `nn::Conv2d` calls it. Release 0.1 found only those,
  /// so they are what stored state was made for, and what a step goes back to if the others do not
  /// suit.
  bool is_basic = false;
  at::Tensor input;
  at::Tensor output;
  /// Whether the output goes into a ReLU, and nowhere else.
  bool rectified = false;

  /// Adds `scale` times the gradients of the weight and the bias to `sums`, which has a tensor for
  /// each parameter, if `delta` is the gradient of the output.
  void add_gradients(at::TensorList sums, const at::Tensor& delta, double scale) const;
};

/// Knows the latest run that it followed.
class LayerFinder final : public Tap {
 public:
  /// How a parameter reaches the loss, apart from the uses that were found.
  enum class Elsewhere : uint8_t { kNowhere, kAsTable, kInAnyWay };

  /// With `only_basic`, it finds only the uses that are basic.
  LayerFinder(at::TensorList parameters, bool only_basic)
      : parameters_(parameters), only_basic_(only_basic), views_(parameters) {}

  void start() override;
  /// Lets go of the run's tensors, which would otherwise look as if the closure had kept them.
  void finish() override { outputs_.clear(); }
  void see(const Call& call) override;

  /// Forgets the uses that are not basic and cannot have a row of output for each example.
  void keep_to_examples(int64_t examples);

  [[nodiscard]] const std::vector<LayerUse>& uses() const { return uses_; }
  [[nodiscard]] int64_t products() const { return products_; }
  [[nodiscard]] int64_t operators() const { return operators_; }
  [[nodiscard]] Elsewhere elsewhere(size_t parameter) const { return elsewhere_[parameter]; }

 private:
  struct Output {
    /// Held, so that no later tensor takes its address.
    at::Tensor tensor;
    /// In `uses_`.
    size_t use;
    bool read = false;
  };

  bool take_layer(const Call& call);
  bool take_late_bias(const Call& call);
  /// The place of `value`, if it is a parameter with one value for each channel of `use`.
  [[nodiscard]] std::optional<size_t> bias_for(const LayerUse& use, const c10::IValue& value) const;
  void note_read(const at::Tensor& tensor, std::string_view by);

  at::TensorList parameters_;
  bool only_basic_;
  WeightViews views_;
  std::unordered_map<const c10::TensorImpl*, Output> outputs_;
  std::vector<LayerUse> uses_;
  std::vector<Elsewhere> elsewhere_;
  int64_t products_ = 0;
  int64_t operators_ = 0;
};

/// Adds each of `offsets`, or its stand-in, to the output of the use in the same place. Throws if a
/// run meets other layers than the finder did.
class OffsetAdder final : public Tap {
 public:
  /// It calls `on_other_layers` before it throws.
  OffsetAdder(const LayerFinder& finder, at::TensorList parameters, at::TensorList offsets,
              std::function<void()> on_other_layers)
      : finder_(finder),
        parameters_(parameters),
        offsets_(offsets),
        on_other_layers_(std::move(on_other_layers)) {}

  void start() override;
  void finish() override;
  void see(const Call& call) override;

 private:
  void require_same_layers(bool same) const;

  const LayerFinder& finder_;
  at::TensorList parameters_;
  at::TensorList offsets_;
  std::function<void()> on_other_layers_;
  int64_t products_ = 0;
  size_t next_ = 0;
  /// What this run has rearranged, or given to a product.
  std::unordered_set<const c10::TensorImpl*> read_;
};

}  // namespace fwdgrad::detail
