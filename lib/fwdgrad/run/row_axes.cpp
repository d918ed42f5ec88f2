#include "fwdgrad/run/row_axes.h"

#include <c10/util/accumulate.h>

#include "fwdgrad/operators/unwrapped.h"

namespace fwdgrad::detail {
namespace {

/// One tensor argument of an operator, whose axis is known, beside one of the operator's results.
struct Passage {
  const c10::FunctionSchema& schema;
  const OperatorFacts& facts;
  std::span<const c10::IValue> arguments;
  size_t place;
  const at::Tensor& given;
  RowAxis axis;
  const at::Tensor& result;

  [[nodiscard]] RowAxis kept_if(bool kept) const { return kept ? axis : axis.lost(); }
  [[nodiscard]] RowAxis broadcast() const { return axis.at(axis.dim + result.dim() - given.dim()); }
  /// The number of dimensions after that of the rows.
  [[nodiscard]] int64_t later_dims() const { return given.dim() - 1 - axis.dim; }
  /// For a weight or a mask, which may have been taken for the batch because of its size.
  [[nodiscard]] RowAxis ignored_unless_perturbed(const RowAxis& otherwise) const {
    return axis.perturbed ? otherwise : RowAxis();
  }
};

/// What a result gets from two arguments. Each member's noise can only be where a perturbed
/// argument has its rows, whatever is thought of the other arguments.
RowAxis joined(const RowAxis& left, const RowAxis& right) {
  if (left.perturbed != right.perturbed) {
    return left.perturbed ? left : right;
  }
  if (left.dim == RowAxis::kNone || right.dim == RowAxis::kNone) {
    return left.dim == RowAxis::kNone ? right : left;
  }
  return left == right ? left : left.lost();
}

/// Finds the dimension of a `view` that steps through memory as that of the rows does.
RowAxis in_view(const RowAxis& axis, int64_t stride, const at::Tensor& view) {
  for (int64_t dim = 0; axis.is_known() && stride != 0 && dim < view.dim(); ++dim) {
    if (view.size(dim) == axis.size && view.stride(dim) == stride) {
      return axis.at(dim);
    }
  }
  return axis.lost();
}

/// A reshape keeps the number of entries from one row to the next.
RowAxis reshaped(const Passage& call, int64_t rows) {
  const int64_t step =
      call.axis.inner * c10::multiply_integers(call.given.sizes().slice(call.axis.dim + 1));
  int64_t later = 1;
  for (int64_t dim = call.result.dim(); step > 0 && dim-- > 0 && step % later == 0;
       later *= call.result.size(dim)) {
    if (const int64_t inner = step / later; call.result.size(dim) % (inner * rows) == 0) {
      return {.dim = dim,
              .size = call.result.size(dim),
              .inner = inner,
              .perturbed = call.axis.perturbed};
    }
  }
  return call.axis.lost();
}

/// For an operator that works along the dimensions `along`, and may drop them or, as stack does,
/// add one.
RowAxis beside(const Passage& call, const c10::IValue& along) {
  const int64_t added = call.result.dim() - call.given.dim();
  const auto dims = along.isInt()       ? std::vector{along.toInt()}
                    : along.isIntList() ? along.toIntVector()
                                        : std::vector<int64_t>();
  const bool has_other_rank = call.place > 0 && holds_tensor(call.arguments[0]) &&
                              call.arguments[0].toTensor().dim() != call.given.dim();
  int64_t earlier = 0;
  for (const int64_t given : dims) {
    const int64_t dim = c10::maybe_wrap_dim(given, std::max(call.given.dim(), call.result.dim()));
    if (added <= 0 && dim == call.axis.dim) {
      return call.axis.lost();
    }
    earlier += dim <= call.axis.dim ? 1 : 0;
  }
  if (dims.empty() || has_other_rank || (added > 0 && call.facts.name != "aten::stack")) {
    return call.axis.lost();
  }
  return call.axis.at(call.axis.dim + (std::clamp<int64_t>(added, -1, 1) * earlier));
}

/// For `x[:, indices]`, `table[rows]` and writes of the first kind, with one tensor of integers.
RowAxis indexed(const Passage& call) {
  const auto indices = call.arguments[1].toListRef();
  const int64_t skipped = std::ssize(indices) - 1;
  if (std::ranges::any_of(indices.slice(0, skipped), holds_tensor) ||
      !holds_tensor(indices.back()) || indices.back().toTensor().scalar_type() == at::kBool) {
    return call.axis.lost();
  }
  if (call.place == 1) {
    return skipped == 0 && call.arguments.size() == 2
               ? call.axis
               : call.ignored_unless_perturbed(call.axis.lost());
  }
  return call.kept_if(call.axis.dim < skipped &&
                      call.given.dim() == call.arguments[0].toTensor().dim());
}

/// For products and attention, which broadcast all but the last two dimensions.
RowAxis multiplied(const Passage& call, size_t left) {
  const bool is_attention = call.facts.kind == OperatorFacts::Kind::kFused;
  if (call.place < left || call.later_dims() >= 2) {
    return is_attention && call.place > 2 ? call.ignored_unless_perturbed(call.broadcast())
                                          : call.broadcast();
  }
  const bool has_matrices =
      call.arguments[left].toTensor().dim() > 1 && call.arguments[left + 1].toTensor().dim() > 1;
  if (!is_attention && has_matrices && call.later_dims() == (call.place == left ? 1 : 0)) {
    return call.broadcast();
  }
  return call.place == left ? call.axis.lost() : call.ignored_unless_perturbed(call.axis.lost());
}

/// For an operator that mixes only some last dimensions of its input: returns how many, or nothing.
std::optional<int64_t> mixed_dims(const Passage& call, std::string_view name) {
  if (is_among(name, {"embedding", "one_hot"})) {
    return 0;
  }
  if (is_among(name, {"linear", "multinomial"})) {
    return 1;
  }
  if (is_among(name, {"layer_norm", "rms_norm", "pad", "constant_pad_nd"})) {
    return std::ssize(call.arguments[1].toListRef()) / (name.ends_with("norm") ? 1 : 2);
  }
  const bool mixes_examples =
      name == "batch_norm" && call.arguments[call.facts.training.value_or(0)].toBool();
  const bool by_example = call.facts.is_product() || name.find("pool") != std::string_view::npos ||
                          name.starts_with("upsample") || name.starts_with("conv_transpose") ||
                          is_among(name, {"group_norm", "instance_norm", "batch_norm"});
  return by_example && !mixes_examples ? std::optional(call.given.dim() - 1) : std::nullopt;
}

RowAxis passed_on(const Passage& call, int64_t rows) {
  constexpr std::string_view kPrefix = "aten::";
  std::string_view name = call.facts.name;
  if (!name.starts_with(kPrefix) || (call.facts.writes_shapes && !call.facts.writes_values)) {
    return call.axis.lost();
  }
  name.remove_prefix(kPrefix.size());
  name.remove_suffix(name.ends_with('_') && !name.ends_with("__") ? 1 : 0);
  if (is_among(name, {"view", "reshape", "flatten", "unflatten", "view_as", "reshape_as",
                      "_unsafe_view", "ravel"})) {
    return reshaped(call, rows);
  }
  if (call.facts.is_pointwise || call.facts.kind == OperatorFacts::Kind::kRandomEntries ||
      is_among(name, {"to",   "_to_copy",    "type_as", "clone",  "contiguous", "copy",   "fill",
                      "zero", "masked_fill", "where",   "repeat", "isin",       "tril",   "triu",
                      "gelu", "rsub",        "__and__", "__or__", "__iand__",   "__ior__"})) {
    return call.broadcast();
  }
  if (call.facts.is_view && is_ordinary(call.given) && is_ordinary(call.result) &&
      call.result.is_alias_of(call.given)) {
    return in_view(call.axis, call.given.stride(call.axis.dim), call.result);
  }
  if (is_among(name, {"index", "index_put"})) {
    return indexed(call);
  }
  if (is_among(name, {"matmul", "mm", "bmm", "addmm", "baddbmm", "scaled_dot_product_attention"})) {
    return multiplied(call, /*left=*/name.find("add") != std::string_view::npos ? 1 : 0);
  }
  if (const auto mixed = mixed_dims(call, name)) {
    const bool is_input = call.place == (name == "embedding" ? 1 : 0);
    return is_input ? call.kept_if(call.later_dims() >= *mixed)
                    : call.ignored_unless_perturbed(call.axis.lost());
  }
  const auto along = call.schema.argumentIndexWithName("dim");
  return along ? beside(call, call.arguments[*along]) : call.axis.lost();
}

}  // namespace

RowAxes::RowAxes(int64_t rows, const Model& model) : rows_(rows) {
  for (const auto& [parameter, name] : model.names) {
    of_model_.insert(parameter);
  }
  for (const auto& buffer : model.buffers) {
    of_model_.insert(buffer.unsafeGetTensorImpl());
  }
}

RowAxis RowAxes::of(const at::Tensor& tensor) {
  RowAxis axis;
  if (const RowAxis* noted = notes_.find(tensor)) {
    axis = *noted;
  } else if (tensor.dim() > 0 && !tensor.is_nested() && tensor.size(0) == rows_ &&
             !of_model_.contains(tensor.unsafeGetTensorImpl())) {
    axis = {.dim = 0, .size = rows_};
  }
  const auto found = written_.empty() || !is_ordinary(tensor)
                         ? written_.end()
                         : written_.find(tensor.storage().unsafeGetStorageImpl());
  if (found == written_.end() || (axis.perturbed && found->second.axis.is_known())) {
    return axis;
  }
  return in_view(found->second.axis, found->second.stride, tensor);
}

void RowAxes::follow(const c10::OperatorHandle& op, const OperatorFacts& facts,
                     std::span<const c10::IValue> arguments, std::span<const c10::IValue> results) {
  for_each_tensor(results, [&](const at::Tensor& result) {
    // The positions that arange counts may happen to be as many as the rows.
    bool is_computed = facts.name == "aten::arange";
    RowAxis axis;
    for (size_t place = 0; place < arguments.size() && facts.name != "aten::lift_fresh"; ++place) {
      for_each_tensor(arguments.subspan(place, facts.ignores_values(place) ? 0 : 1),
                      [&](const at::Tensor& given) {
                        is_computed = true;
                        RowAxis own = of(given);
                        if (own.is_known()) {
                          own = passed_on({.schema = op.schema(),
                                           .facts = facts,
                                           .arguments = arguments,
                                           .place = place,
                                           .given = given,
                                           .axis = own,
                                           .result = result},
                                          rows_);
                        }
                        const bool fits = !own.is_known() || (own.dim < result.dim() &&
                                                              result.size(own.dim) == own.size);
                        axis = joined(axis, fits ? own : own.lost());
                      });
    }
    if (is_computed) {
      note(result, axis);
    }
    if (axis.perturbed && !facts.written.empty() && is_ordinary(result)) {
      std::erase_if(written_, [](const auto& entry) { return entry.second.pin.expired(); });
      written_.insert_or_assign(result.storage().unsafeGetStorageImpl(),
                                Written{.pin = result.storage().getWeakStorageImpl(),
                                        .axis = axis,
                                        .stride = axis.is_known() ? result.stride(axis.dim) : 0});
    }
  });
}

}  // namespace fwdgrad::detail
