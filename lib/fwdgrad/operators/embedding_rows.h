// Backprop never trains an embedding's padding row, and can divide each row's gradient by the
// number of its uses. LibTorch does both in the backward pass alone.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/stack.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "fwdgrad/operators/operator_facts.h"

namespace fwdgrad::detail {

/// Calls `aten::embedding`, so that its result changes with the weight as backprop says it does.
/// `unperturbed` is the weight's value with no perturbation, or undefined if that is not known.
void call_embedding(const c10::OperatorHandle& op, torch::jit::Stack* stack,
                    const at::Tensor& unperturbed);

/// Finds the rows whose gradient is zero because the loss reads them only as padding.
class PaddingRows {
 public:
  explicit PaddingRows(size_t parameters) : rows_(parameters) {}

  /// Notes a read of the parameter in `place`. Unless it is a lookup with padding, `row` is -1.
  void note_read(size_t place, int64_t row) {
    rows_[place] = rows_[place].value_or(row) == row ? row : -1;
  }

  [[nodiscard]] std::optional<int64_t> row_of(size_t place) const {
    return rows_[place] == -1 ? std::nullopt : rows_[place];
  }

 private:
  std::vector<std::optional<int64_t>> rows_;
};

}  // namespace fwdgrad::detail
