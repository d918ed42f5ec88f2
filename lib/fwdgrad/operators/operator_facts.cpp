#include "fwdgrad/operators/operator_facts.h"

#include <algorithm>
#include <array>
#include <initializer_list>
#include <string_view>
#include <unordered_map>
#include <utility>

namespace fwdgrad::detail {
namespace {

OperatorFacts::Kind kind_of(const c10::FunctionSchema& schema, std::string_view name) {
  using enum OperatorFacts::Kind;
  if (is_among(name, {"lstm", "gru", "rnn_tanh", "rnn_relu"})) {
    return kRecurrent;
  }
  if (name == "scaled_dot_product_attention") {
    return kAttention;
  }
  const auto tensors = std::ranges::count_if(schema.arguments(), [](const c10::Argument& argument) {
    return argument.type()->kind() == c10::TypeKind::TensorType;
  });
  if (is_among(name, {"dropout", "dropout_", "alpha_dropout", "alpha_dropout_"})) {
    return kRandomEntries;
  }
  if (tensors == 1 && is_among(name, {"rand_like", "randn_like", "randint_like", "bernoulli_",
                                      "normal_", "uniform_", "exponential_", "random_", "cauchy_",
                                      "log_normal_", "geometric_"})) {
    return kRandomFill;
  }
  if (name == "_has_compatible_shallow_copy_type") {
    return kBeforeSetData;
  }
  if (name == "embedding" && schema.overload_name().empty()) {
    return kEmbedding;
  }
  if (name == "cross_entropy_loss") {
    return kCrossEntropy;
  }
  return name == "equal" ? kEqual : kOrdinary;
}

OperatorFacts::Product product_of(const c10::FunctionSchema& schema, std::string_view name) {
  using enum OperatorFacts::Product;
  constexpr std::array<std::pair<std::string_view, OperatorFacts::Product>, 10> kProducts{{
      {"linear", kLinear},
      {"matmul", kMatmul},
      {"mm", kMm},
      {"addmm", kAddmm},
      {"conv1d", kConvolution},
      {"conv2d", kConvolution},
      {"conv3d", kConvolution},
      {"convolution", kGeneralConvolution},
      {"_convolution", kGeneralConvolution},
      {"embedding", kLookup},
  }};
  const auto* found = std::ranges::find(kProducts, name, [](const auto& row) { return row.first; });
  const bool usual = is_among(schema.overload_name(), {"", "padding", "deprecated"});
  return found != kProducts.end() && usual ? found->second : kNone;
}

std::vector<size_t> dropout_switches_of(const c10::FunctionSchema& schema) {
  std::vector<size_t> places;
  for (const char* name : {"dropout", "dropout_p", "train"}) {
    if (const auto place = schema.argumentIndexWithName(name)) {
      places.push_back(*place);
    }
  }
  return places;
}

bool works_entrywise(const c10::OperatorHandle& op) {
  const auto& schema = op.schema();
  // The conjugate of a real tensor is that tensor itself, although its schema does not say so.
  const auto is_simple = [](const c10::Argument& argument) {
    return argument.alias_info() == nullptr && argument.name() != "memory_format" &&
           argument.type()->kind() != c10::TypeKind::ListType;
  };
  return op.hasTag(at::Tag::pointwise) && !op.hasTag(at::Tag::nondeterministic_seeded) &&
         std::ranges::all_of(schema.arguments(), is_simple) && schema.returns().size() == 1 &&
         schema.returns()[0].type()->kind() == c10::TypeKind::TensorType &&
         schema.name() != "aten::conj_physical";
}

}  // namespace

std::optional<c10::OperatorHandle> find_operator(const std::string& name, const char* suffix) {
  const size_t dot = name.find('.');
  const std::string overload = dot == std::string::npos ? "" : name.substr(dot + 1);
  return c10::Dispatcher::singleton().findSchema(
      {"aten::" + name.substr(0, dot) + suffix, overload});
}

const OperatorFacts& OperatorFacts::of(const c10::OperatorHandle& op) {
  thread_local std::unordered_map<const c10::FunctionSchema*, OperatorFacts> cache;
  OperatorFacts& facts = cache.try_emplace(&op.schema(), op).first->second;
  // A library that is unloaded leaves the address of its schema to another operator.
  if (facts.name != op.schema().name()) {
    facts = OperatorFacts(op);
  }
  return facts;
}

OperatorFacts::OperatorFacts(const c10::OperatorHandle& op) : name(op.schema().name()) {
  constexpr std::string_view kPrefix = "aten::";
  const auto& schema = op.schema();
  std::string_view own = name;
  own.remove_prefix(own.starts_with(kPrefix) ? kPrefix.size() : 0);
  kind = kind_of(schema, own);
  product = product_of(schema, own);
  along = schema.argumentIndexWithName("dim");
  is_seeded = own == name || op.hasTag(at::Tag::nondeterministic_seeded);
  dropout_switches = dropout_switches_of(schema);
  is_pointwise = op.hasTag(at::Tag::pointwise);
  is_entrywise = own != name && works_entrywise(op);
  is_loss = !schema.is_mutable() && (own.ends_with("_loss") ||
                                     is_among(own, {"nll_loss_nd", "kl_div", "binary_cross_entropy",
                                                    "binary_cross_entropy_with_logits"}));
  rearranges = is_among(own, {"t", "transpose", "permute", "mT", "numpy_T", "slice", "narrow",
                              "split", "split_with_sizes", "chunk", "view", "reshape", "flatten",
                              "squeeze", "unsqueeze", "contiguous", "to"});
  if (own.starts_with("new_") || own.ends_with("_like")) {
    pattern = 0;
  } else if (is_among(own, {"to", "type_as", "expand_as", "view_as", "reshape_as"})) {
    pattern = 1;
  }
  if (is_among(own, {"requires_grad_", "detach_", "retain_grad", "record_stream"})) {
    return;  // Their schemas say that they write, but they change neither values nor shapes.
  }

  // The schemas of normalisations and of quantisation's observer do not say that they write.
  const bool normalises = is_among(own, {"batch_norm", "instance_norm", "native_batch_norm"});
  const bool observes = own == "fused_moving_avg_obs_fake_quant";
  writes_values = !op.hasTag(at::Tag::inplace_view);
  writes_shapes = !writes_values;
  for (size_t place = 0; place < schema.arguments().size(); ++place) {
    const auto& argument = schema.arguments()[place];
    const auto* alias = argument.alias_info();
    if ((alias != nullptr && alias->isWrite()) ||
        ((normalises || observes) && argument.name().starts_with("running_")) ||
        (observes && is_among(argument.name(), {"scale", "zero_point"}))) {
      written.push_back(place);
    } else if (normalises && is_among(argument.name(), {"training", "use_input_stats"})) {
      training = place;
    } else if (argument.name() == "accumulate") {
      accumulate = place;
    }
    is_view |= alias != nullptr && !alias->isWrite();
    writes_shapes |= argument.is_out();
  }
  replaces = is_among(own, {"copy_", "fill_", "zero_", "index_put_"});
}

}  // namespace fwdgrad::detail
