// The fast path of the torch backend. The closure still runs under LibTorch's vmap and dual
// tensors, but its layers and its commonest other operators are answered on plain stacked tensors.
#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "fwdgrad/core/perturbation.h"
#include "fwdgrad/run/clean_products.h"
#include "fwdgrad/run/stacking.h"
#include "fwdgrad/trace/interposer.h"
#include "fwdgrad/trace/layer_call.h"
#include "fwdgrad/trace/tensor_notes.h"

namespace fwdgrad::detail {

/// The noise that layers add to their outputs as offsets, so that it is never formed.
struct OffsetNoise {
  at::TensorList parameters{};
  /// Both are null if there is no such noise.
  const Chunk* chunk = nullptr;
  /// For each parameter, why its noise has to be formed. The string is empty if it takes offsets.
  const std::vector<std::string>* dense_reasons = nullptr;
  /// The step of ES, or 1 for a tangent.
  double scale = 1;
  /// Decides how outputs of 16 bits round.
  Key rounding{};

  [[nodiscard]] bool has_offsets(size_t place) const {
    return chunk != nullptr && place < dense_reasons->size() && (*dense_reasons)[place].empty();
  }
};

/// Says that the loss reads a parameter through the operator `reader`, and not as a layer's weight.
inline std::string read_through(const std::string& reader) {
  return "the loss reads it through " + reader + " in a way that offsets cannot follow";
}

class FastPass final : public Shortcuts {
 public:
  /// Serves the run of `interposer`. A parameter that takes offsets needs a stand-in there all the
  /// same, which is asked for only if the closure reads it other than as a layer's weight.
  FastPass(Interposer& interposer, const Stacking& stacking, const OffsetNoise& noise,
           CleanProducts* clean = nullptr);

  std::optional<size_t> spared_argument(const OperatorFacts& facts,
                                        std::span<const c10::IValue> arguments) override;
  bool answer(const c10::OperatorHandle& op, const OperatorFacts& facts, torch::jit::Stack* stack,
              std::optional<size_t> spared) override;

  /// The name of the operator that the closure is calling.
  [[nodiscard]] std::string reader() const;
  [[nodiscard]] bool added_offsets() const {
    return std::ranges::any_of(uses_, [](size_t count) { return count > 0; });
  }

 private:
  /// Makes views of a parameter that takes offsets from the parameter itself, and follows them.
  bool answer_view(const c10::OperatorHandle& op, const OperatorFacts& facts,
                   torch::jit::Stack* stack);
  std::optional<Stacked> run_layer(const LayerCall& call, std::span<const c10::IValue> arguments,
                                   bool with_offsets);
  /// Returns each member's own weight, if forming those costs less than the layer's offsets.
  std::optional<Stacked> cheaper_weights(const LayerCall& call, const Stacked& input,
                                         const at::Tensor& weight);
  /// Adds the offsets for the layer's weight, which is a `part` of a parameter.
  void add_offsets(Stacked& output, const Layer& layer, const WeightPart& part,
                   const Stacked& input);
  /// Returns the `input` that was opened from the tensor `given`, in at least 32 bits.
  Stacked widened(const at::Tensor& given, const Stacked& input);
  /// The layer's output with no offsets and no bias.
  Stacked product(const LayerCall& call, const Stacked& input, const Stacked& weight);
  /// Makes `output.each` ready to be added to.
  void set_members_apart(Stacked& output) const;
  void add_bias(Stacked& output, Stacked bias, const Layer& layer) const;

  Interposer& interposer_;
  Stacking stacking_;
  CleanProducts* clean_;
  OffsetNoise noise_;
  bool has_offsets_;
  WeightViews views_;
  /// For each parameter, how many layers have taken it.
  std::vector<size_t> uses_;
  /// The operator that the closure is calling, and the layer that it is.
  const OperatorFacts* current_ = nullptr;
  std::optional<LayerCall> call_;
  /// The latest layer's input in 32 bits, for layers that share an input, as attention's do. The
  /// note on the input holds LibTorch's count of the writes to it.
  Stacked widened_;
  TensorNotes<int64_t> widened_from_;
};

}  // namespace fwdgrad::detail
