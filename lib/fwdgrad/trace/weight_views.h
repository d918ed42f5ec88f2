// Follows the views that a run makes of its parameters, such as the transpose that `nn::Linear`
// takes, or the three parts of attention's packed projection.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "fwdgrad/layers/layer.h"
#include "fwdgrad/operators/operator_facts.h"

namespace fwdgrad::detail {

/// Serves one run, in which the parameters are plain tensors.
class WeightViews {
 public:
  explicit WeightViews(at::TensorList parameters);

  /// The place of the parameter that `tensor` is, or is a known view of.
  [[nodiscard]] std::optional<size_t> place_of(const at::Tensor& tensor) const;

  /// Takes an operator that has run. If it only made views of a parameter that can be followed,
  /// this remembers them and returns true. A view just like a known one is replaced by that, so
  /// that a long unroll does not pile them up.
  bool follow(const OperatorFacts& facts, std::span<const c10::IValue> arguments,
              std::span<c10::IValue> results);

  /// Whether `tensor` is a parameter, or its `t()`.
  [[nodiscard]] bool is_whole(const at::Tensor& tensor) const {
    const auto found = known_.find(tensor.unsafeGetTensorImpl());
    return found != known_.end() &&
           (found->second.is_transpose || tensor.is_same(parameters_[found->second.place]));
  }

  /// Returns the view of a parameter's `stand_in` that the known `view` is of the parameter.
  [[nodiscard]] at::Tensor same_view_of(const at::Tensor& stand_in, const at::Tensor& view) const;

  /// The same for many stand-ins, `[count, ...]`, which are contiguous.
  [[nodiscard]] at::Tensor same_view_of_each(const at::Tensor& stand_ins,
                                             const at::Tensor& view) const;

  /// Returns the part that a layer takes as its `weight`, unless that is not whole rows of a known
  /// parameter. With `inputs_first`, the weight's first dimension is the layer's inputs.
  [[nodiscard]] std::optional<WeightPart> part_of(const at::Tensor& weight,
                                                  bool inputs_first) const;

 private:
  struct Known {
    size_t place = 0;
    /// Whether it is the whole parameter's `t()`, which can be followed whatever its strides are.
    bool is_transpose = false;
  };

  const at::Tensor& remember(const at::Tensor& view, const Known& known);
  /// Where a known view starts in its parameter.
  [[nodiscard]] int64_t offset_of(const at::Tensor& view) const;

  at::TensorList parameters_;
  std::unordered_map<const c10::TensorImpl*, Known> known_;
  /// By parameter. They are held, so that no later tensor takes the address of one.
  std::unordered_map<size_t, std::vector<at::Tensor>> views_;
};

}  // namespace fwdgrad::detail
