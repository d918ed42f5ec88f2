#include "fwdgrad/run/row_axes.h"

#include <ATen/ops/arange.h>
#include <c10/util/accumulate.h>

#include "fwdgrad/operators/unwrapped.h"

namespace fwdgrad::detail {
namespace {

/// One tensor argument of an operator, beside one of the operator's results.
struct Passage {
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
    return axis.perturbed_by ? otherwise : RowAxis();
  }
};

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
      RowAxis axis = call.axis.at(dim);
      axis.size = call.result.size(dim);
      axis.inner = inner;
      return axis;
    }
  }
  return call.axis.lost();
}

/// For an operator that works along the dimensions `along`, and may drop them or, as stack does,
/// add one.
RowAxis beside(const Passage& call, const c10::IValue& along) {
  const int64_t added = call.result.dim() - call.given.dim();
  auto dims = along.isIntList() ? along.toIntVector() : std::vector<int64_t>();
  if (along.isInt()) {
    dims.push_back(along.toInt());
  }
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

/// Whether the indices are as in `mask[arange(rows)[:, None], places]`, which keeps each row in its
/// place. It waits for the device.
bool takes_rows_in_order(const Passage& call, c10::ArrayRef<c10::IValue> indices) {
  const auto is_integers = [](const c10::IValue& index) {
    return holds_tensor(index) && index.toTensor().scalar_type() == at::kLong;
  };
  if (call.place != 0 || call.arguments.size() != 2 || call.axis.dim != 0 ||
      !std::ranges::all_of(indices, is_integers)) {
    return false;
  }
  const at::Tensor& first = indices.front().toTensor();
  return first.dim() == call.result.dim() - call.given.dim() + std::ssize(indices) &&
         first.dim() > 0 && first.size(0) == call.axis.size &&
         first.flatten().equal(at::arange(call.axis.size, first.options()));
}

/// For `x[:, indices]`, `table[rows]` and writes of the first kind, with one tensor of integers.
RowAxis indexed(const Passage& call) {
  const auto indices = call.arguments[1].toListRef();
  if (takes_rows_in_order(call, indices)) {
    return call.axis;
  }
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
  const bool is_attention = call.facts.kind == OperatorFacts::Kind::kAttention;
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

RowAxis by_operator(const Passage& call, int64_t rows) {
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
      is_among(name, {"to",          "_to_copy", "type_as",     "clone",
                      "contiguous",  "copy",     "fill",        "zero",
                      "masked_fill", "where",    "repeat",      "isin",
                      "tril",        "triu",     "gelu",        "hardswish",
                      "hardsigmoid", "hardtanh", "log_sigmoid", "feature_dropout",
                      "rsub",        "mse_loss", "l1_loss",     "binary_cross_entropy_with_logits",
                      "__and__",     "__or__",   "__iand__",    "__ior__"})) {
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
    const bool is_input = call.place == (name == "embedding" ? 1U : 0U);
    return is_input ? call.kept_if(call.later_dims() >= *mixed)
                    : call.ignored_unless_perturbed(call.axis.lost());
  }
  if (is_among(name, {"cross_entropy_loss", "nll_loss_nd"})) {
    return call.place == kWeights
               ? call.ignored_unless_perturbed(call.axis.lost())
               : call.kept_if(call.axis.dim == 0 && call.given.dim() + call.result.dim() > 1);
  }
  return call.facts.along ? beside(call, call.arguments[*call.facts.along]) : call.axis.lost();
}

/// Returns what the result gets from the argument.
RowAxis passed_on(const Passage& call, int64_t rows) {
  const RowAxis axis = call.axis.is_known() ? by_operator(call, rows) : call.axis;
  const bool fits =
      !axis.is_known() || (axis.dim < call.result.dim() && call.result.size(axis.dim) == axis.size);
  return fits ? axis : axis.lost();
}

std::optional<size_t> either(std::optional<size_t> first, std::optional<size_t> second) {
  return first ? first : second;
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
  const RowAxis* noted = notes_.find(tensor);
  const RowAxis axis = noted != nullptr ? *noted : of_unnoted(tensor);
  const auto found = written_.empty() || !is_ordinary(tensor)
                         ? written_.end()
                         : written_.find(tensor.storage().unsafeGetStorageImpl());
  if (found == written_.end()) {
    return axis;
  }
  const auto& [pin, written, stride] = found->second;
  const bool is_up_to_date =
      written.is_known() && (axis.perturbed_by || (axis.is_known() && !written.perturbed_by));
  return is_up_to_date ? axis : in_view(written, stride, tensor);
}

RowAxis RowAxes::of_unnoted(const at::Tensor& tensor) const {
  if (tensor.dim() == 0 || tensor.is_nested() || of_model_.contains(tensor.unsafeGetTensorImpl())) {
    return {};
  }
  if (tensor.size(0) != rows_) {
    return {.dim = RowAxis::kOutside};
  }
  const auto found =
      is_ordinary(tensor) ? lookalikes_.find(tensor.const_data_ptr()) : lookalikes_.end();
  if (found != lookalikes_.end() && !found->second.pin.expired() &&
      tensor.strides() == at::IntArrayRef(found->second.strides)) {
    return found->second.axis;
  }
  return {.dim = 0, .size = rows_};
}

RowAxis RowAxes::assume_first_dim(size_t place) {
  open_assumptions_.insert(place);
  return {.dim = 0, .size = rows_, .assumed_by = place};
}

std::optional<size_t> RowAxes::follow(const OperatorFacts& facts,
                                      std::span<const c10::IValue> arguments,
                                      std::span<const c10::IValue> results) {
  // A literal or a random tensor is data, as one from outside is. Any other factory gives a
  // constant. A single row is everywhere, and need not be followed.
  if (rows_ == 1 ||
      is_among(facts.name, {"aten::detach_", "aten::rand", "aten::randn", "aten::randint"})) {
    return std::nullopt;
  }
  if (facts.name == "aten::lift_fresh") {
    // A literal's values are written into an empty tensor, out of sight.
    if (const at::Tensor& literal = results[0].toTensor(); of(literal).is_shared()) {
      notes_.erase(literal);
    }
    return std::nullopt;
  }
  for_each_tensor(results, [&](const at::Tensor& result) {
    RowAxis axis;
    bool takes_rows = false;
    for (size_t place = 0; place < arguments.size(); ++place) {
      for_each_tensor(arguments.subspan(place, facts.ignores_values(place) ? 0 : 1),
                      [&](const at::Tensor& given) {
                        const RowAxis own = passed_on({.facts = facts,
                                                       .arguments = arguments,
                                                       .place = place,
                                                       .given = given,
                                                       .axis = of(given),
                                                       .result = result},
                                                      rows_);
                        takes_rows |=
                            !given.is_same(result) && (own.is_known() || own.perturbed_by);
                        axis = joined(axis, own);
                      });
    }
    if (axis.dim == RowAxis::kOutside && result.dim() > 0 && result.size(0) == rows_ &&
        is_among(facts.name, {"aten::expand", "aten::repeat", "aten::repeat_interleave"})) {
      axis = {.dim = 0, .size = rows_};
    }
    note_result(result, axis, takes_rows && !facts.written.empty());
  });
  return std::exchange(blamed_, std::nullopt);
}

RowAxis RowAxes::joined(const RowAxis& left, const RowAxis& right) {
  RowAxis both = left.lost();
  if (left.is_shared() || right.is_shared()) {
    both = left.is_shared() && right.dim != RowAxis::kConstant ? right : left;
  } else if (left.is_known() && right.is_known()) {
    return met(left, right);
  } else if (left.perturbed_by.has_value() != right.perturbed_by.has_value()) {
    // A member's noise is only where the perturbed argument has its rows, whatever the other holds.
    both = left.perturbed_by ? left : right;
  }
  if (!both.is_known()) {
    blamed_ = either(either(left.assumed_by, right.assumed_by), blamed_);
  }
  return both;
}

RowAxis RowAxes::met(const RowAxis& left, const RowAxis& right) {
  RowAxis both = left;
  both.perturbed_by = either(left.perturbed_by, right.perturbed_by);
  if (left.dim != right.dim || left.inner != right.inner) {
    blamed_ = either(either(left.assumed_by, right.assumed_by), either(both.perturbed_by, blamed_));
    return both.lost();
  }
  // Of two assumptions that agree, the one that stays open answers for both.
  both.assumed_by = right.assumed_by ? left.assumed_by : std::nullopt;
  if (const auto settled = either(right.assumed_by, left.assumed_by);
      settled && settled != both.assumed_by) {
    open_assumptions_.erase(*settled);
  }
  return both;
}

void RowAxes::note_result(const at::Tensor& result, const RowAxis& axis, bool wrote_rows) {
  note(result, axis);
  if (axis.is_shared() || !is_ordinary(result)) {
    return;
  }
  const auto has_gone = [](const auto& entry) { return entry.second.pin.expired(); };
  if (axis.dim != 0 && result.dim() > 0 && result.size(0) == rows_) {
    std::erase_if(lookalikes_, has_gone);
    lookalikes_.insert_or_assign(result.const_data_ptr(),
                                 Lookalike{.pin = result.storage().getWeakStorageImpl(),
                                           .axis = axis,
                                           .strides = c10::DimVector(result.strides())});
  }
  if (wrote_rows) {
    std::erase_if(written_, has_gone);
    written_.insert_or_assign(result.storage().unsafeGetStorageImpl(),
                              Written{.pin = result.storage().getWeakStorageImpl(),
                                      .axis = axis,
                                      .stride = axis.is_known() ? result.stride(axis.dim) : 0});
  }
}

}  // namespace fwdgrad::detail
