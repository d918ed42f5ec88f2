#include "fwdgrad/fused/perceptron_form.h"

#include <ATen/core/Reduction.h>

#include <algorithm>
#include <cmath>
#include <unordered_map>

namespace fwdgrad::detail {
namespace {

using Stage = Form::Stage;
using Proved = std::optional<Form>;

bool is_at(const Operand& operand, Stage stage) {
  return operand.form != nullptr && operand.form->stage == stage;
}

bool is_tensor(const Operand& operand, const at::Tensor& tensor) {
  return operand.value->isTensor() && operand.value->toTensor().is_same(tensor);
}

bool is_absent(const Operand& operand) {
  return operand.value->isNone() ||
         (operand.value->isTensor() && !operand.value->toTensor().defined());
}

/// Returns the operand's value if it is a real number that is known on the host, and else NaN.
double number_in(const Operand& operand) {
  const c10::IValue& value = *operand.value;
  if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    const bool known =
        operand.constant && tensor.is_cpu() && tensor.numel() == 1 && !tensor.is_complex();
    return known ? tensor.item<double>() : std::nan("");
  }
  return value.isDouble() || value.isInt() ? value.toScalar().toDouble() : std::nan("");
}

bool all_ones(std::span<const Operand> operands) {
  return std::ranges::all_of(operands, [](const Operand& each) { return number_in(each) == 1; });
}

/// The closure may write to its own tensors later in the run.
at::Tensor protected_copy(const Operand& operand, at::IntArrayRef shape) {
  return operand.value->toTensor().detach().clone(at::MemoryFormat::Contiguous).view(shape);
}

int64_t output_count(const Operation& operation) { return operation.parameters.back().size(0); }

/// Whether the first operand has a row for each example, and a column for each output.
bool has_example_rows(const Operation& operation) {
  const at::Tensor& values = operation.operands[0].value->toTensor();
  return values.dim() == 2 && values.size(1) == output_count(operation);
}

bool is_last_dim(const Operation& operation, const Operand& dim) {
  return number_in(dim) == -1 || number_in(dim) == static_cast<double>(operation.result.dim() - 1);
}

/// The form of `input` after the layer whose weight follows `layer` others.
Proved through_layer(const Operation& operation, const Operand& input, size_t layer,
                     const Operand& bias) {
  const at::TensorList parameters = operation.parameters;
  const bool follows = layer == 0 ? input.constant && operation.result.numel() > 0
                                  : is_at(input, Stage::kActivated) && input.form->layers == layer;
  if (!follows || !is_tensor(bias, parameters[(2 * layer) + 1])) {
    return std::nullopt;
  }
  Form form = layer == 0 ? Form() : *input.form;
  if (layer == 0) {
    form.batch.inputs = protected_copy(input, {-1, parameters[0].size(1)});
  }
  form.layers = layer + 1;
  form.stage = 2 * form.layers == parameters.size() ? Stage::kOutputs : Stage::kAffine;
  return form;
}

std::optional<size_t> layer_of_weight(const Operation& operation, const Operand& weight) {
  for (size_t place = 0; place < operation.parameters.size(); place += 2) {
    if (is_tensor(weight, operation.parameters[place])) {
      return place / 2;
    }
  }
  return std::nullopt;
}

Proved linear_rule(const Operation& operation) {
  const auto operands = operation.operands;
  const auto layer = layer_of_weight(operation, operands[1]);
  return layer ? through_layer(operation, operands[0], *layer, operands[2]) : std::nullopt;
}

Proved transpose_rule(const Operation& operation) {
  const auto layer = layer_of_weight(operation, operation.operands[0]);
  return layer ? Proved({.stage = Stage::kTransposedWeight, .layers = *layer}) : std::nullopt;
}

Proved addmm_rule(const Operation& operation) {
  const auto operands = operation.operands;
  if (!is_at(operands[2], Stage::kTransposedWeight) || !all_ones(operands.subspan(3))) {
    return std::nullopt;
  }
  return through_layer(operation, operands[1], operands[2].form->layers, operands[0]);
}

template <Activation kActivation>
Proved activation_rule(const Operation& operation) {
  const Operand& input = operation.operands[0];
  const auto constants = operation.operands.subspan(1);
  const bool standard = kActivation == Activation::kGelu
                            ? constants[0].value->toStringView() == "none"
                            : all_ones(constants);
  if (!standard || !is_at(input, Stage::kAffine) ||
      (input.form->layers > 1 && input.form->batch.activation != kActivation)) {
    return std::nullopt;
  }
  Form form = *input.form;
  form.stage = Stage::kActivated;
  form.batch.activation = kActivation;
  return form;
}

/// For operators that keep the entries and their order.
Proved reshape_rule(const Operation& operation) {
  const Operand& input = operation.operands[0];
  return input.form != nullptr && input.form->stage != Stage::kTransposedWeight
             ? Proved(*input.form)
             : std::nullopt;
}

Proved dropout_rule(const Operation& operation) {
  const bool drops = number_in(operation.operands[1]) != 0 && operation.operands[2].value->toBool();
  return drops ? std::nullopt : reshape_rule(operation);
}

Proved log_softmax_rule(const Operation& operation) {
  const Operand& input = operation.operands[0];
  if (!is_at(input, Stage::kOutputs) || !is_last_dim(operation, operation.operands[1]) ||
      operation.result.dim() == 0 || operation.result.size(-1) != output_count(operation)) {
    return std::nullopt;
  }
  Form form = *input.form;
  form.stage = Stage::kLogProbabilities;
  return form;
}

/// The cross-entropies of the examples in the first operand, summed, if `labels` has one for each.
Proved labelled_terms(const Operation& operation, const Operand& labels) {
  Form form = *operation.operands[0].form;
  const int64_t examples = form.batch.examples();
  const at::Tensor& given = labels.value->toTensor();
  if (!has_example_rows(operation) || !labels.constant || given.scalar_type() != at::kLong ||
      given.numel() != examples || given.dim() == 0 || given.size(0) != examples) {
    return std::nullopt;
  }
  form.stage = Stage::kTerms;
  form.batch.loss = {.labels = protected_copy(labels, {-1}),
                     .scale = static_cast<double>(examples)};
  return form;
}

Proved gather_rule(const Operation& operation) {
  const auto operands = operation.operands;
  auto form = is_at(operands[0], Stage::kLogProbabilities) && is_last_dim(operation, operands[1])
                  ? labelled_terms(operation, operands[2])
                  : std::nullopt;
  if (form) {
    form->batch.loss.scale *= -1;
  }
  return form;
}

/// The operands are the values, the labels, the classes' weights, the reduction, the label that is
/// ignored, and for `cross_entropy_loss` the smoothing.
template <Stage kTaken>
Proved likelihood_rule(const Operation& operation) {
  const auto operands = operation.operands;
  const bool plain =
      is_absent(operands[2]) && (operands.size() == 5 || number_in(operands[5]) == 0);
  auto form =
      plain && is_at(operands[0], kTaken) ? labelled_terms(operation, operands[1]) : std::nullopt;
  if (!form) {
    return form;
  }
  OutputLoss& loss = form->batch.loss;
  const bool averages = operands[3].value->toInt() == at::Reduction::Mean;
  loss.scale = averages ? 1 : loss.scale;
  // On a GPU, to find out that no label is ignored would make the host wait.
  const auto ignored = loss.labels.eq(operands[4].value->toInt());
  if (!ignored.is_cpu() || ignored.any().item<bool>()) {
    loss.labels.masked_fill_(ignored, 0);
    // A weight of zero would not cancel an ignored example that is not finite.
    form->batch.inputs = form->batch.inputs.masked_fill(ignored.unsqueeze(1), 0);
    const auto kept = ignored.logical_not().to(operation.result.scalar_type());
    loss.weights = averages ? kept.div(kept.mean()) : kept;
  }
  return form;
}

/// The difference of the first two operands, if one is the outputs and the other their targets.
Proved errors_between(const Operation& operation) {
  const size_t place = operation.operands[0].constant ? 1 : 0;
  const Operand& outputs = operation.operands[place];
  const Operand& targets = operation.operands[1 - place];
  if (!is_at(outputs, Stage::kOutputs) || !targets.constant || !targets.value->isTensor()) {
    return std::nullopt;
  }
  const at::Tensor& values = outputs.value->toTensor();
  const at::Tensor& wanted = targets.value->toTensor();
  if (wanted.sizes() != values.sizes() || wanted.dtype() != values.dtype() ||
      wanted.device() != values.device() || wanted.is_same(operation.result)) {
    return std::nullopt;
  }
  Form form = *outputs.form;
  form.stage = Stage::kErrors;
  form.batch.loss = {.targets = protected_copy(targets, {-1, output_count(operation)})};
  return form;
}

Form squares_of(Form errors) {
  errors.stage = Stage::kTerms;
  errors.batch.loss.scale = static_cast<double>(errors.batch.examples());
  return errors;
}

Proved subtract_rule(const Operation& operation) {
  return all_ones(operation.operands.subspan(2)) ? errors_between(operation) : std::nullopt;
}

Proved square_rule(const Operation& operation) {
  const auto operands = operation.operands;
  const bool squares = operands.size() == 1 || number_in(operands[1]) == 2;
  return squares && is_at(operands[0], Stage::kErrors) ? Proved(squares_of(*operands[0].form))
                                                       : std::nullopt;
}

Proved mse_rule(const Operation& operation) {
  const auto errors = errors_between(operation);
  if (!errors) {
    return std::nullopt;
  }
  Form form = squares_of(*errors);
  if (operation.operands[2].value->toInt() == at::Reduction::Mean) {
    form.batch.loss.scale = 1 / static_cast<double>(output_count(operation));
  }
  return form;
}

/// The form of a result whose entries add up to `factor` times what those of `terms` do.
Proved scaled_terms(const Operand& terms, double factor) {
  if (!is_at(terms, Stage::kTerms) || !std::isfinite(factor)) {
    return std::nullopt;
  }
  Form form = *terms.form;
  form.batch.loss.scale *= factor;
  return form;
}

Proved sum_rule(const Operation& operation) { return scaled_terms(operation.operands[0], 1); }

Proved negate_rule(const Operation& operation) { return scaled_terms(operation.operands[0], -1); }

Proved mean_rule(const Operation& operation) {
  const Operand& terms = operation.operands[0];
  return scaled_terms(terms, static_cast<double>(operation.result.numel()) /
                                 static_cast<double>(terms.value->toTensor().numel()));
}

Proved multiply_rule(const Operation& operation) {
  const auto operands = operation.operands;
  if (is_at(operands[0], Stage::kErrors) && operands[0].form == operands[1].form) {
    return squares_of(*operands[0].form);
  }
  if (operands[0].constant && !is_tensor(operands[0], operation.result)) {
    return scaled_terms(operands[1], number_in(operands[0]));
  }
  return scaled_terms(operands[0], number_in(operands[1]));
}

Proved divide_rule(const Operation& operation) {
  const auto operands = operation.operands;
  const bool rounds = operands.size() > 2 && !is_absent(operands[2]);
  return rounds ? std::nullopt : scaled_terms(operands[0], 1 / number_in(operands[1]));
}

using FormRule = Proved (*)(const Operation&);

const std::unordered_map<std::string_view, FormRule>& form_rules() {
  static const std::unordered_map<std::string_view, FormRule> rules{
      {"linear", linear_rule},
      {"t", transpose_rule},
      {"addmm", addmm_rule},
      {"relu", activation_rule<Activation::kRelu>},
      {"elu", activation_rule<Activation::kElu>},
      {"tanh", activation_rule<Activation::kTanh>},
      {"gelu", activation_rule<Activation::kGelu>},
      {"dropout", dropout_rule},
      {"clone", reshape_rule},
      {"contiguous", reshape_rule},
      {"flatten", reshape_rule},
      {"reshape", reshape_rule},
      {"squeeze", reshape_rule},
      {"to", reshape_rule},
      {"unsqueeze", reshape_rule},
      {"view", reshape_rule},
      {"log_softmax", log_softmax_rule},
      {"gather", gather_rule},
      {"nll_loss", likelihood_rule<Stage::kLogProbabilities>},
      {"nll_loss_nd", likelihood_rule<Stage::kLogProbabilities>},
      {"cross_entropy_loss", likelihood_rule<Stage::kOutputs>},
      {"sub", subtract_rule},
      {"square", square_rule},
      {"pow", square_rule},
      {"mse_loss", mse_rule},
      {"sum", sum_rule},
      {"mean", mean_rule},
      {"neg", negate_rule},
      {"mul", multiply_rule},
      {"div", divide_rule}};
  return rules;
}

}  // namespace

bool has_form_rule(std::string_view name) { return form_rules().contains(name); }

std::optional<Form> form_of_result(const Operation& operation) {
  const auto rule = form_rules().find(operation.name);
  // A result of another dtype has been rounded, as under autocast.
  const at::Tensor& model = operation.parameters.front();
  if (rule == form_rules().end() || operation.result.dtype() != model.dtype() ||
      operation.result.device() != model.device()) {
    return std::nullopt;
  }
  return rule->second(operation);
}

}  // namespace fwdgrad::detail
