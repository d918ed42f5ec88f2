// Follows where the rows of a batch lie in each tensor that a model computes from the batch. A
// model may flatten the rows with the tokens, or put time first. Where an operator mixes the rows,
// or is not known here, the rows are lost: they are never guessed from a size.
#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <unordered_set>

#include "fwdgrad/operators/operator_facts.h"
#include "fwdgrad/trace/model.h"
#include "fwdgrad/trace/tensor_notes.h"

namespace fwdgrad::detail {

/// Says that entry i of a tensor's dimension `dim` belongs to row (i / inner) % rows of the batch.
struct RowAxis {
  /// Values of `dim` for a tensor that is not computed from the batch, and for one whose entries
  /// cannot be assigned to rows.
  static constexpr int64_t kNone = -1;
  static constexpr int64_t kLost = -2;

  int64_t dim = kNone;
  /// That of the dimension.
  int64_t size = 0;
  int64_t inner = 1;
  /// Whether the members' noise has reached the tensor.
  bool perturbed = false;

  [[nodiscard]] bool is_known() const { return dim >= 0; }
  [[nodiscard]] RowAxis at(int64_t other_dim) const {
    return {.dim = other_dim < 0 ? kLost : other_dim,
            .size = size,
            .inner = inner,
            .perturbed = perturbed};
  }
  [[nodiscard]] RowAxis lost() const { return at(kLost); }
  bool operator==(const RowAxis&) const = default;
};

class RowAxes {
 public:
  /// A tensor that no operator has computed from others is taken for the batch if its first
  /// dimension has the size `rows`, unless it is one of the `model`'s parameters or buffers.
  RowAxes(int64_t rows, const Model& model);

  [[nodiscard]] RowAxis of(const at::Tensor& tensor);
  void note(const at::Tensor& tensor, const RowAxis& axis) { notes_.set(tensor, axis); }

  /// Notes the axes of the results of an operator that has run.
  void follow(const c10::OperatorHandle& op, const OperatorFacts& facts,
              std::span<const c10::IValue> arguments, std::span<const c10::IValue> results);

 private:
  /// Perturbed values that were written into some memory, which older tensors may show.
  struct Written {
    c10::weak_intrusive_ptr<c10::StorageImpl> pin;
    RowAxis axis;
    /// That of the rows' dimension in memory.
    int64_t stride = 0;
  };

  int64_t rows_;
  std::unordered_set<const c10::TensorImpl*> of_model_;
  TensorNotes<RowAxis> notes_;
  std::unordered_map<const c10::StorageImpl*, Written> written_;
};

}  // namespace fwdgrad::detail
