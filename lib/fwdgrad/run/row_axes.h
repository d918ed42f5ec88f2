// Follows where the rows of a batch lie in each tensor that a model computes from the batch. A
// model may flatten the rows with the tokens, or put time first. Where an operator mixes the rows,
// or is not known here, the rows are lost.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <unordered_map>
#include <unordered_set>

#include "fwdgrad/operators/operator_facts.h"
#include "fwdgrad/trace/model.h"
#include "fwdgrad/trace/tensor_notes.h"

namespace fwdgrad::detail {

/// Says that entry i of a tensor's dimension `dim` belongs to row (i / inner) % rows of the batch.
struct RowAxis {
  /// Values of `dim` for a tensor that has no rows. It is computed from constants and the model
  /// alone, or also from an outside tensor that is not the batch, or else its rows have been lost.
  static constexpr int64_t kConstant = -1;
  static constexpr int64_t kOutside = -2;
  static constexpr int64_t kLost = -3;

  int64_t dim = kConstant;
  /// That of the dimension.
  int64_t size = 0;
  int64_t inner = 1;
  /// The place of the latest parameter whose noise has reached the tensor, if any has.
  std::optional<size_t> perturbed_by{};
  /// Set if the axis was only assumed, for the layer of the parameter in this place.
  std::optional<size_t> assumed_by{};

  [[nodiscard]] bool is_known() const { return dim >= 0; }
  [[nodiscard]] bool is_shared() const { return dim == kConstant || dim == kOutside; }
  [[nodiscard]] RowAxis at(int64_t other_dim) const {
    RowAxis moved = *this;
    moved.dim = other_dim < 0 ? kLost : other_dim;
    return moved;
  }
  [[nodiscard]] RowAxis lost() const { return at(kLost); }
};

class RowAxes {
 public:
  /// A tensor from outside is taken for the batch if its first dimension has the size `rows`, or is
  /// repeated to that size. The `model`'s parameters and buffers never are.
  RowAxes(int64_t rows, const Model& model);

  /// Adds to the model's own tensors. The caller keeps `tensor` alive.
  void exempt(const at::Tensor& tensor) { of_model_.insert(tensor.unsafeGetTensorImpl()); }

  [[nodiscard]] RowAxis of(const at::Tensor& tensor);
  void note(const at::Tensor& tensor, const RowAxis& axis) { notes_.set(tensor, axis); }

  /// Returns an axis for a tensor that the rows share, such as their positions, as a layer of the
  /// parameter in `place` takes it. The assumption stands open until the result meets the batch's
  /// own rows on the same dimension.
  RowAxis assume_first_dim(size_t place);
  [[nodiscard]] const std::set<size_t>& open_assumptions() const { return open_assumptions_; }

  /// Notes the axes of the results of an operator that has run. If perturbed rows have met rows on
  /// another dimension, or an assumed axis is lost, it returns the place of the parameter to blame.
  std::optional<size_t> follow(const OperatorFacts& facts, std::span<const c10::IValue> arguments,
                               std::span<const c10::IValue> results);

 private:
  /// Rows that were written into some memory, which older tensors may show.
  struct Written {
    c10::weak_intrusive_ptr<c10::StorageImpl> pin;
    RowAxis axis;
    /// That of the rows' dimension in memory.
    int64_t stride = 0;
  };

  /// A tensor whose first dimension is as long as the batch's, but does not hold the rows.
  struct Lookalike {
    c10::weak_intrusive_ptr<c10::StorageImpl> pin;
    RowAxis axis;
    c10::DimVector strides;
  };

  /// Returns the axis of a tensor that no operator has returned.
  [[nodiscard]] RowAxis of_unnoted(const at::Tensor& tensor) const;
  /// Returns what a result gets from two arguments.
  RowAxis joined(const RowAxis& left, const RowAxis& right);
  /// The same for two arguments whose axes are both known.
  RowAxis met(const RowAxis& left, const RowAxis& right);
  /// Notes a result's axis, also by its memory if the operator `wrote_rows` into an older tensor.
  void note_result(const at::Tensor& result, const RowAxis& axis, bool wrote_rows);

  int64_t rows_;
  std::unordered_set<const c10::TensorImpl*> of_model_;
  TensorNotes<RowAxis> notes_;
  std::unordered_map<const c10::StorageImpl*, Written> written_;
  /// By their first value's address, since `data()` and NumPy give the same values as a new tensor.
  std::unordered_map<const void*, Lookalike> lookalikes_;
  std::set<size_t> open_assumptions_;
  std::optional<size_t> blamed_;
};

}  // namespace fwdgrad::detail
