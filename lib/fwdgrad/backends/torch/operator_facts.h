// What the interposer needs to know of an operator, and how it reaches the operator's tensors.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/ivalue.h>

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace fwdgrad::detail {

struct OperatorFacts {
  enum class Kind : uint8_t {
    kOrdinary,
    /// Its fused kernels have no forward-mode or batching rule.
    kFused,
    /// It draws a random number for each entry of its first argument, in the order of memory.
    kRandomEntries,
    /// The same, and it reads only that argument's shape and strides.
    kRandomFill,
    /// `Tensor::set_data` calls it first, and is no operator itself.
    kBeforeSetData,
    kEmbedding,
    kEqual,
  };

  explicit OperatorFacts(const c10::OperatorHandle& op);

  Kind kind = Kind::kOrdinary;
  /// The places of the arguments that it writes to.
  std::vector<size_t> written;
  /// For a normalisation, the place of the flag without which it writes nothing. With the flag, it
  /// reads nothing from the written arguments, and accepts having none.
  std::optional<size_t> training;
  /// Whether it may change their values, and whether their shapes.
  bool writes_values = true;
  bool writes_shapes = false;
  /// Whether it replaces their values without reading them, unless it has a flag to accumulate.
  bool replaces = false;
  std::optional<size_t> accumulate;
  /// Whether it only makes views.
  bool is_view = false;

  [[nodiscard]] bool overwrites(std::span<const c10::IValue> arguments) const {
    return replaces && !(accumulate && arguments[*accumulate].toBool());
  }
};

inline bool holds_tensor(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined();
}

/// Calls `visit` with each defined tensor in `values`, including those in lists.
template <typename Visit>
void for_each_tensor(std::span<const c10::IValue> values, const Visit& visit) {
  for (const auto& value : values) {
    const bool is_list = value.isTensorList() || value.isOptionalTensorList();
    for (const auto& item : is_list ? value.toListRef() : c10::ArrayRef<c10::IValue>(&value, 1)) {
      if (holds_tensor(item)) {
        visit(item.toTensor());
      }
    }
  }
}

/// Replaces each such tensor in `value` by what `replace` returns. The caller's list is left alone.
template <typename Replace>
void replace_each_tensor(c10::IValue& value, const Replace& replace) {
  if (holds_tensor(value)) {
    value = replace(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    const c10::impl::GenericList list(value.toList().elementType());
    for (const auto& item : value.toListRef()) {
      list.push_back(holds_tensor(item) ? c10::IValue(replace(item.toTensor())) : item);
    }
    value = list;
  }
}

}  // namespace fwdgrad::detail
