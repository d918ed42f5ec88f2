// To perturb activations: finds the layers that a closure runs, and meets them again in later runs.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <unordered_set>
#include <vector>

#include "fwdgrad/layers/layer_use.h"
#include "fwdgrad/trace/interposer.h"
#include "fwdgrad/trace/layer_call.h"
#include "fwdgrad/trace/tensor_notes.h"

namespace fwdgrad::detail {

/// Knows the latest run that it followed.
class LayerFinder final : public Tap {
 public:
  /// How a parameter reaches the loss, apart from the uses that were found. A later one outranks an
  /// earlier.
  enum class Elsewhere : uint8_t {
    kNowhere,
    kAsTable,
    /// Through layers whose shapes favour noise on the weight.
    kAsNarrowLayer,
    kInAnyWay,
  };

  struct Setting {
    /// Whether it finds only the uses that are basic.
    bool only_basic = false;
    /// If it is set, no output is kept, and the inputs only if together they fit in so many bytes.
    std::optional<int64_t> input_budget{};
  };

  LayerFinder(at::TensorList parameters, const Setting& setting)
      : parameters_(parameters), setting_(setting), views_(parameters) {}

  void start() override;
  void finish() override { copies_.clear(); }
  void see(const Call& call) override;

  /// Forgets each use for which `fate` returns anything but `kNowhere`. Its weight then reaches the
  /// loss in that way.
  void drop_uses(const std::function<Elsewhere(const LayerUse&)>& fate);

  [[nodiscard]] const std::vector<LayerUse>& uses() const { return uses_; }
  [[nodiscard]] bool kept_inputs() const { return room_ >= 0; }
  [[nodiscard]] int64_t products() const { return products_; }
  [[nodiscard]] int64_t operators() const { return operators_; }
  [[nodiscard]] Elsewhere elsewhere(size_t parameter) const { return elsewhere_[parameter]; }

 private:
  struct Output {
    /// In `uses_`.
    size_t use;
    bool read = false;
  };

  struct Copy {
    at::Tensor values;
    /// The version that the tensor then had.
    int64_t version = 0;
  };

  bool take_layer(const Call& call);
  bool take_late_bias(const Call& call);
  /// Gives the latest use the copies that the setting asks for.
  void keep(const at::Tensor& input, const at::Tensor& output);
  /// The place of `value`, if it is a parameter with one value for each channel of `use`.
  [[nodiscard]] std::optional<size_t> bias_for(const LayerUse& use, const c10::IValue& value) const;
  void note_read(const at::Tensor& tensor, std::string_view by);

  at::TensorList parameters_;
  Setting setting_;
  WeightViews views_;
  TensorNotes<Output> outputs_;
  /// Of the inputs, so that layers that share one share its copy.
  TensorNotes<Copy> copies_;
  std::vector<LayerUse> uses_;
  std::vector<Elsewhere> elsewhere_;
  /// What is left of the input budget.
  int64_t room_ = 0;
  int64_t products_ = 0;
  int64_t operators_ = 0;
};

/// Visits each of the finder's uses as a later run comes to it. Throws if that run meets other
/// layers than the finder did.
class LayerVisitor final : public Tap {
 public:
  /// Takes the use's place in the finder's list, and the operator that has just run it.
  using Visit = std::function<void(size_t, const Call&)>;

  /// It calls `on_other_layers` before it throws.
  LayerVisitor(const LayerFinder& finder, at::TensorList parameters, Visit visit,
               std::function<void()> on_other_layers)
      : finder_(finder),
        parameters_(parameters),
        visit_(std::move(visit)),
        on_other_layers_(std::move(on_other_layers)) {}

  void start() override;
  void finish() override;
  void see(const Call& call) override;

 private:
  void require_same_layers(bool same) const;

  const LayerFinder& finder_;
  at::TensorList parameters_;
  Visit visit_;
  std::function<void()> on_other_layers_;
  int64_t products_ = 0;
  size_t next_ = 0;
  /// What this run has rearranged, or given to a product.
  std::unordered_set<const c10::TensorImpl*> read_;
};

/// Adds `offset`, which has as many values, to the output that a visited layer hands the closure.
void add_to_output(const Call& call, const at::Tensor& offset);

}  // namespace fwdgrad::detail
