// What one plain run of a closure did with the trainable parameters: which layers it ran on them,
// and how else it read them.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "fwdgrad/layers/layer_use.h"
#include "fwdgrad/trace/tap.h"
#include "fwdgrad/trace/tensor_notes.h"
#include "fwdgrad/trace/weight_views.h"

namespace fwdgrad::detail {

/// How a parameter reaches the loss, apart from its recorded uses as a layer's weight or bias. A
/// later value outranks an earlier one.
enum class OtherRead : uint8_t {
  kNone,
  /// As an embedding whose lookups are not recorded.
  kTable,
  /// Through layers whose outputs outnumber the weights.
  kNarrowLayer,
  kAny,
};

/// Describes the latest run that it was a tap of.
class Trace final : public Tap {
 public:
  struct Setting {
    /// Says whether to record a use, whose `input` is set only if an earlier use has the same. The
    /// weight of a use that is not recorded counts as read in another way.
    std::function<bool(const LayerUse&, const Call&)> records;
    /// The uses keep copies of their inputs only if together those fit in so many bytes.
    int64_t input_budget = std::numeric_limits<int64_t>::max();
    bool keeps_outputs = false;
    /// Whether `depends_on_parameters` will be asked.
    bool follows_dependence = false;
  };

  Trace(at::TensorList parameters, Setting setting)
      : parameters_(parameters), setting_(std::move(setting)), views_(parameters) {}

  void start() override;
  void finish() override { copies_.clear(); }
  void see(const Call& call) override;

  /// Forgets each use for which `fate` returns anything but `kNone`, and notes that as the way in
  /// which the use's weight is read.
  void drop_uses(const std::function<OtherRead(const LayerUse&)>& fate);
  /// Notes that the parameters of `use` are read in another way, but keeps the use in the list.
  void note_other_read(const LayerUse& use, OtherRead way);

  [[nodiscard]] at::TensorList parameters() const { return parameters_; }
  [[nodiscard]] const std::vector<LayerUse>& uses() const { return uses_; }
  [[nodiscard]] bool kept_inputs() const { return room_ >= 0; }
  /// The number of matrix products, convolutions and lookups so far.
  [[nodiscard]] int64_t products() const { return products_; }
  [[nodiscard]] OtherRead other_read(size_t place) const { return other_reads_[place]; }
  /// The first operator that took the parameter other than as a layer, even for its shape alone.
  /// It is empty if there was none.
  [[nodiscard]] const std::string& other_reader(size_t place) const { return readers_[place]; }
  [[nodiscard]] bool depends_on_parameters(const at::Tensor& tensor) const;

  /// A hash of the run's operators, their modes, and the uses with their shapes.
  [[nodiscard]] uint64_t fingerprint() const;

 private:
  struct Output {
    /// In `uses_`.
    size_t use;
    bool read = false;
  };
  struct Copy {
    at::Tensor values;
    /// The version that the tensor had when it was copied.
    int64_t version = 0;
  };

  bool take_layer(const Call& call);
  bool take_late_bias(const Call& call);
  /// Takes `bytes` from the input budget. If they do not fit, it drops all that was kept.
  bool makes_room(size_t bytes);
  /// The place of `value`, if it is a parameter with one value for each channel of `use`.
  [[nodiscard]] std::optional<size_t> bias_for(const LayerUse& use, const c10::IValue& value) const;
  void note_read(const at::Tensor& tensor, std::string_view by, bool for_values = true);
  void follow_dependence(const Call& call);

  at::TensorList parameters_;
  Setting setting_;
  WeightViews views_;
  TensorNotes<Output> outputs_;
  /// Of the inputs, so that layers that share an input share its copy.
  TensorNotes<Copy> copies_;
  std::vector<LayerUse> uses_;
  std::vector<OtherRead> other_reads_;
  std::vector<std::string> readers_;
  /// The memory whose values were computed from a parameter. A weak pointer keeps its address from
  /// being used again.
  std::unordered_map<const c10::StorageImpl*, c10::weak_intrusive_ptr<c10::StorageImpl>> dependent_;
  size_t dependent_when_pruned_ = 0;
  /// What is left of the input budget.
  int64_t room_ = 0;
  int64_t products_ = 0;
  uint64_t operators_hash_ = 0;
};

}  // namespace fwdgrad::detail
