// Members as rows: each row of one ordinary batch runs as a candidate of its own (Sarkar et al.
// 2025, arXiv:2511.16652). The model runs once and nothing is undone, so caches, sampling and
// branches on values need no support.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "fwdgrad/core/measurer.h"
#include "fwdgrad/operators/embedding_rows.h"
#include "fwdgrad/run/row_axes.h"
#include "fwdgrad/trace/layer_call.h"
#include "fwdgrad/trace/operator_hook.h"

namespace fwdgrad::detail {

/// While it exists, a layer on its thread runs with the plain weight, and each row's low-rank noise
/// is added to the output. A parameter that is read entry by entry, such as a norm's gain, is
/// replaced by each row's own. An operator that reads a parameter in any other way throws.
class RowRun final : public OperatorHook {
 public:
  /// All references must outlive it.
  struct Setting {
    const WeightMemory& weights;
    const Model& model;
    /// Its directions must have factors.
    Request request;
    /// For each row, a candidate as `Candidates` numbers them.
    std::vector<int64_t> candidates;
    PaddingRows& padding;
  };

  RowRun(Setting setting, at::TensorList parameters);

  void call(const c10::OperatorHandle& op, torch::jit::Stack* stack) override;

  /// Says that `tensor` belongs to the model, and so is not the batch, whatever its size.
  void exempt(const at::Tensor& tensor) { axes_.exempt(tensor); }

  /// Throws if no operator has read a parameter, or if a layer's rows never met the batch's.
  void finish() const;

 private:
  using Arguments = std::span<c10::IValue>;

  [[nodiscard]] bool is_parameter(const c10::IValue& value) const {
    return holds_tensor(value) && views_.place_of(value.toTensor()).has_value();
  }
  [[noreturn]] void refuse(const at::Tensor& parameter, const std::string& reason) const;

  /// Notes the operator's reads of parameters, and returns one of those, or an undefined tensor.
  at::Tensor note_reads(const OperatorFacts& facts, Arguments arguments);

  /// These run an operator that reads a parameter. `traced` are the arguments that `RowAxes` is
  /// told.
  void run_layer(const c10::OperatorHandle& op, const LayerCall& call, torch::jit::Stack* stack,
                 Arguments traced);
  void run_norm(const c10::OperatorHandle& op, const OperatorFacts& facts, torch::jit::Stack* stack,
                Arguments traced);
  void run_pointwise(const c10::OperatorHandle& op, torch::jit::Stack* stack, Arguments traced);

  /// Returns the axis of an `input` that is about to meet `parameter`, and replaces the input by an
  /// alias that counts as perturbed. One row that all rows share is repeated for each of them.
  RowAxis claim(c10::IValue& input, const at::Tensor& parameter);

  /// Returns each row's own value of a parameter or its `view`, shaped to broadcast over a tensor
  /// of `dims` dimensions whose rows are on `axis`. `later_dims` of size 1 follow the view's own.
  at::Tensor moved(const at::Tensor& view, const RowAxis& axis, int64_t dims,
                   int64_t later_dims = 0);
  /// Returns each row's factors for the matrix in `place`, with the row's step in them.
  const at::Tensor& factors(size_t place);

  Setting setting_;
  int64_t rows_ = std::ssize(setting_.candidates);
  /// The members that the rows lie among.
  Chunk chunk_;
  /// For each row: its member among those, the number of its step in the stencil, and that step.
  /// The centre's step comes after the others, and is zero.
  at::Tensor member_of_row_;
  at::Tensor step_number_of_row_;
  at::Tensor step_of_row_;
  /// For each parameter, the rows' factors and the rows' own values. Each is made when first
  /// needed.
  std::vector<at::Tensor> factors_;
  std::vector<at::Tensor> moved_;
  WeightViews views_;
  RowAxes axes_;
  bool read_a_parameter_ = false;
};

}  // namespace fwdgrad::detail
