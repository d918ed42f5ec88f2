// Backprop never trains an embedding's padding row, and can divide each row's gradient by the
// number of its uses. LibTorch does both in the backward pass alone.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/stack.h>

#include <algorithm>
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
  /// Notes that an operator reads the parameter in `place` as its argument number `argument`.
  void note_read(size_t place, const OperatorFacts& facts, std::span<const c10::IValue> arguments,
                 size_t argument) {
    const bool looks_up = facts.kind == OperatorFacts::Kind::kEmbedding && argument == 0;
    note_read(place, looks_up ? arguments[2].toInt() : -1);
  }

  /// Notes a read of the parameter in `place`. Unless it is a lookup with padding, `row` is -1.
  void note_read(size_t place, int64_t row) {
    rows_.resize(std::max(rows_.size(), place + 1));
    rows_[place] = rows_[place].value_or(row) == row ? row : -1;
  }

  void note_reads(const PaddingRows& other) {
    for (size_t place = 0; place < other.rows_.size(); ++place) {
      if (const auto row = other.rows_[place]) {
        note_read(place, *row);
      }
    }
  }

  [[nodiscard]] std::optional<int64_t> row_of(size_t place) const {
    return place >= rows_.size() || rows_[place] == -1 ? std::nullopt : rows_[place];
  }

 private:
  std::vector<std::optional<int64_t>> rows_;
};

}  // namespace fwdgrad::detail
