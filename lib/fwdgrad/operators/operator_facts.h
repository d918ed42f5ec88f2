// What the interposer needs to know of an operator, and how it reaches the operator's tensors.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/ivalue.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace fwdgrad::detail {

struct OperatorFacts {
  enum class Kind : uint8_t {
    kOrdinary,
    /// The fused kernels of these two have no forward-mode or batching rule.
    kRecurrent,
    kAttention,
    /// It draws a random number for each entry of its first argument, in the order of memory.
    kRandomEntries,
    /// The same, and it reads only that argument's shape and strides.
    kRandomFill,
    /// `Tensor::set_data` calls it first, and is no operator itself.
    kBeforeSetData,
    kEmbedding,
    kEqual,
    /// cross_entropy_loss, whose arguments `EntropyArgument` names.
    kCrossEntropy,
  };

  /// The ways in which an operator can take an input and a weight matrix.
  enum class Product : uint8_t {
    kNone,
    kLinear,
    kMatmul,
    kMm,
    kAddmm,
    /// Such as conv2d.
    kConvolution,
    /// One that can also be transposed, as a trace calls.
    kGeneralConvolution,
    kLookup,
  };

  explicit OperatorFacts(const c10::OperatorHandle& op);

  /// Returns the facts from a cache that belongs to this thread.
  static const OperatorFacts& of(const c10::OperatorHandle& op);

  /// Such as "aten::addmm".
  std::string name;
  uint64_t name_hash = std::hash<std::string>()(name);
  Kind kind = Kind::kOrdinary;
  Product product = Product::kNone;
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
  /// Whether it only selects or reorders the values of its first argument, as a view if it can.
  bool rearranges = false;
  /// Whether each entry of its result depends only on the entries in the same place of its
  /// arguments, once they are broadcast.
  bool is_pointwise = false;
  /// Whether it also returns one new tensor, draws nothing and takes no list.
  bool is_entrywise = false;
  /// Whether it is one of LibTorch's loss functions, and returns a new tensor.
  bool is_loss = false;

  /// The place of an argument of which it reads only the shape, dtype or device.
  std::optional<size_t> pattern;
  /// The place of the argument that names the dimensions along which it works.
  std::optional<size_t> along;
  /// Whether it may draw from the global generators.
  bool is_seeded = false;
  /// The places of a dropout's share and of its flag for training. If either argument is zero, the
  /// operator draws nothing.
  std::vector<size_t> dropout_switches;

  [[nodiscard]] bool draws(std::span<const c10::IValue> arguments) const {
    return is_seeded && std::ranges::none_of(dropout_switches, [&](size_t place) {
             return arguments[place].isScalar() && arguments[place].toScalar().toDouble() == 0;
           });
  }

  [[nodiscard]] bool ignores_values(size_t place) const { return place == pattern; }
  [[nodiscard]] bool is_fused() const {
    return kind == Kind::kRecurrent || kind == Kind::kAttention;
  }
  [[nodiscard]] bool is_product() const { return product != Product::kNone; }
  [[nodiscard]] bool overwrites(std::span<const c10::IValue> arguments) const {
    return replaces && !(accumulate && arguments[*accumulate].toBool());
  }
};

enum EntropyArgument : uint8_t { kLogits, kLabels, kWeights, kReduction, kIgnored, kSmoothing };

/// Finds an operator by a name such as "add.Tensor", unless this release of LibTorch lacks it. The
/// `suffix` goes before the overload.
std::optional<c10::OperatorHandle> find_operator(const std::string& name, const char* suffix = "");

inline bool is_among(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

/// Whether a factor, such as addmm's alpha, is 1.
inline bool is_one(const c10::IValue& factor) {
  return factor.isScalar() && factor.toScalar().equal(1);
}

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
