#include "fwdgrad/run/row_run.h"

#include <ATen/autocast_mode.h>
#include <ATen/functorch/DynamicLayer.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>

#include "fwdgrad/layers/fast_product.h"
#include "fwdgrad/operators/plain_operators.h"
#include "fwdgrad/operators/unwrapped.h"
#include "fwdgrad/runtime/own_arithmetic.h"
#include "fwdgrad/runtime/rounding.h"

namespace fwdgrad::detail {
namespace {

/// Returns a view of `tensor` with the rows first, and with two dimensions in place of their old
/// one.
at::Tensor split_by_row(const at::Tensor& tensor, const RowAxis& axis, int64_t rows) {
  return tensor.unflatten(axis.dim, {-1, rows, axis.inner}).movedim(axis.dim + 1, 0);
}

/// Returns `tensor` with so many more dimensions of size 1 at its end.
at::Tensor with_later_dims(const at::Tensor& tensor, int64_t count) {
  auto shape = tensor.sizes().vec();
  shape.resize(shape.size() + count, 1);
  return tensor.reshape(shape);
}

/// Runs an operator as it stands, but a CPU's matrix product by `fast_linear`, since a population's
/// few rows are the case that LibTorch's BLAS shares worst among threads.
void run_plainly(const c10::OperatorHandle& op, const std::optional<LayerCall>& call,
                 torch::jit::Stack* stack) {
  const auto arguments = std::span(*stack).last(op.schema().arguments().size());
  bool is_fast = call && call->layer.kind == Layer::Kind::kLinear &&
                 !at::autocast::is_autocast_enabled(at::kCPU);
  for_each_tensor(is_fast ? arguments : arguments.first(0), [&](const at::Tensor& tensor) {
    is_fast &= tensor.is_cpu() && is_ordinary(tensor) && tensor.is_floating_point() &&
               tensor.dtype() == arguments[call->weight].toTensor().dtype();
  });
  if (!is_fast || !call || (call->bias && arguments[*call->bias].toTensor().dim() != 1)) {
    op.callBoxed(stack);
    return;
  }
  const at::Tensor& weight = arguments[call->weight].toTensor();
  auto output =
      fast_linear(arguments[call->input].toTensor(), call->inputs_first ? weight.t() : weight);
  if (call->bias) {
    output.add_(arguments[*call->bias].toTensor());
  }
  torch::jit::drop(*stack, arguments.size());
  stack->emplace_back(std::move(output));
}

}  // namespace

RowRun::RowRun(Setting setting, at::TensorList parameters)
    : OperatorHook(&setting.weights, /*alone=*/true),
      setting_(std::move(setting)),
      factors_(parameters.size()),
      moved_(parameters.size()),
      views_(parameters),
      axes_(rows_, setting_.model) {
  const c10::impl::ExcludeDispatchKeyGuard inside(kHookKey);
  const Directions& directions = *setting_.request.directions;
  auto steps = setting_.request.stencil.steps;
  const int64_t count = std::ssize(steps);
  steps.push_back(0);
  const auto candidates = at::tensor(setting_.candidates);
  const auto members = candidates.floor_divide(count).clamp_max(directions.population() - 1);
  const auto numbers = candidates.remainder(count).masked_fill(
      candidates.eq(count * directions.population()), count);
  const auto first = members.min().item<int64_t>();
  chunk_ = directions.chunk({.first = first, .count = members.max().item<int64_t>() + 1 - first},
                            /*lazily=*/true);
  const Layout& layout = directions.layout();
  member_of_row_ = members.sub(first).to(layout.device);
  step_number_of_row_ = numbers.to(layout.device);
  step_of_row_ = at::tensor(steps, at::kDouble)
                     .index_select(0, numbers)
                     .to(layout.device, layout.working_dtype());
}

void RowRun::finish() const {
  for (const size_t place : axes_.open_assumptions()) {
    refuse(
        setting_.weights.parameter(place),
        "its layer's input is not computed from the batch, and its output never meets the batch");
  }
  TORCH_CHECK_VALUE(read_a_parameter_, kByRows,
                    "no operator read a trainable parameter, so every row ran unperturbed. Run the "
                    "model inside, on this thread.");
}

void RowRun::refuse(const at::Tensor& parameter, const std::string& reason) const {
  const WeightMemory& weights = setting_.weights;
  const size_t place = views_.place_of(parameter).value_or(weights.owner_of(parameter).value_or(0));
  TORCH_CHECK_VALUE(false, kByRows, setting_.model.name_of(weights.parameter(place)),
                    " cannot have a value for each row, because ", reason,
                    ". Freeze it to leave it out.");
}

at::Tensor RowRun::note_reads(const OperatorFacts& facts, Arguments arguments) {
  at::Tensor parameter;
  for (size_t place = 0; place < arguments.size(); ++place) {
    for_each_tensor(
        arguments.subspan(place, facts.ignores_values(place) ? 0 : 1),
        [&](const at::Tensor& given) {
          if (const auto known = views_.place_of(given)) {
            parameter = given;
            setting_.padding.note_read(*known, facts, arguments, place);
          } else if (is_ordinary(given) && setting_.weights.owner_of(given)) {
            refuse(given, "the model reads it through its data, or a view that was made earlier");
          }
        });
  }

  if (parameter.defined() && at::functorch::maybeCurrentDynamicLayer()) {
    refuse(parameter, "the model reads it inside a transform of torch.func");
  }
  return parameter;
}

void RowRun::call(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const OperatorFacts& facts = OperatorFacts::of(op);
  const auto arguments = std::span(*stack).last(schema.arguments().size());
  const at::Tensor parameter = note_reads(facts, arguments);

  const at::NoGradGuard no_graph;
  // The parts of a fused recurrent layer or transformer come back here one by one.
  if (parameter.defined() && op.hasKernelForDispatchKey(kPlainOperatorsKey)) {
    op.callBoxedForDispatchKey(kPlainOperatorsKey, *stack);
    return;
  }
  if (parameter.defined() && (facts.is_fused() || facts.name.ends_with("_cell"))) {
    call_in_parts(op, stack);
    return;
  }

  const c10::impl::ExcludeDispatchKeyGuard inside(
      c10::DispatchKeySet{kHookKey, kPlainOperatorsKey});
  c10::SmallVector<c10::IValue, 10> traced(arguments.begin(), arguments.end());
  const auto results = [&] { return std::span(*stack).last(schema.returns().size()); };
  const auto layer = LayerCall::of(facts, traced, views_);
  if (!parameter.defined() || facts.rearranges) {
    run_plainly(op, layer, stack);
    if (parameter.defined() && !views_.follow(facts, traced, results())) {
      refuse(parameter, "the model copies it with " + facts.name);
    }
  } else if (layer) {
    run_layer(op, *layer, stack, traced);
  } else if (is_among(facts.name, {"aten::layer_norm", "aten::rms_norm", "aten::group_norm",
                                   "aten::batch_norm", "aten::instance_norm"})) {
    run_norm(op, facts, stack, traced);
  } else if (facts.is_pointwise &&
             (facts.written.empty() || !is_parameter(arguments[facts.written.front()]))) {
    run_pointwise(op, stack, traced);
  } else {
    refuse(parameter, "the model reads it through " + facts.name);
  }
  if (const auto place = axes_.follow(facts, traced, results())) {
    refuse(setting_.weights.parameter(*place),
           "what it gives cannot be traced to the rows of the batch through " + facts.name);
  }
}

void RowRun::run_layer(const c10::OperatorHandle& op, const LayerCall& call,
                       torch::jit::Stack* stack, Arguments traced) {
  const c10::IValue bias = call.bias ? traced[*call.bias] : c10::IValue();
  const c10::IValue& weight = traced[call.weight];
  if (is_parameter(traced[call.input]) || (is_parameter(weight) && !call.part)) {
    refuse((is_parameter(weight) ? weight : traced[call.input]).toTensor(),
           "it is a layer's input, or a weight in parts");
  }
  const at::Tensor parameter = (is_parameter(weight) ? weight : bias).toTensor();
  const RowAxis axis = claim(traced[call.input], parameter);
  const at::Tensor& input = traced[call.input].toTensor();
  std::span(*stack).last(traced.size())[call.input] = input;
  run_plainly(op, call, stack);

  const OwnArithmetic own_arithmetic;
  const at::Tensor& output = stack->back().toTensor();
  Layer layer = call.layer;
  layer.padding_row = -1;  // A candidate has noise there too.
  const int64_t channels = output.dim() + layer.channels();
  if (axis.dim == channels || (layer.kind == Layer::Kind::kConvolution && axis.dim > 0)) {
    refuse(parameter, "its layer mixes the rows of the batch");
  }
  if (call.part) {
    // An output of 16 bits takes its offset in 32, and is rounded once.
    const at::Tensor& own = factors(call.part->place);
    const auto target = split_by_row(output, axis, rows_);
    const auto sums = target.to(own.scalar_type()).contiguous();
    const Stacked inputs{.each =
                             split_by_row(input, axis, rows_).flatten(axis.dim + 1, axis.dim + 2)};
    const OffsetUse use{
        .layer = layer, .part = *call.part, .number = 0, .input = inputs, .scale = 1};
    use.add_low_rank(own, setting_.weights.parameter(call.part->place).size(0),
                     sums.flatten(axis.dim + 1, axis.dim + 2));
    if (!sums.is_same(target)) {
      target.copy_(sums);
    }
  }
  if (is_parameter(bias)) {
    const int64_t later = std::ssize(layer.window.size);
    output.add_(moved(bias.toTensor(), axis, output.dim(), later)
                    .sub(with_later_dims(bias.toTensor(), later)));
  }
}

void RowRun::run_norm(const c10::OperatorHandle& op, const OperatorFacts& facts,
                      torch::jit::Stack* stack, Arguments traced) {
  // The norm runs without its gain and its bias, which are then applied row by row.
  std::array<c10::IValue, 2> affine;
  const auto arguments = std::span(*stack).last(traced.size());
  for (const size_t i : {0, 1}) {
    if (const auto place = op.schema().argumentIndexWithName(i == 0 ? "weight" : "bias")) {
      affine[i] = std::exchange(arguments[*place], c10::IValue());
    }
  }
  const auto* first =
      std::ranges::find_if(affine, [&](const c10::IValue& value) { return is_parameter(value); });
  if (first == affine.end()) {
    refuse(traced[0].toTensor(), "it is the input of " + facts.name);
  }
  const RowAxis axis = claim(traced[0], first->toTensor());
  arguments[0] = traced[0];
  op.callBoxed(stack);

  const at::Tensor& output = stack->back().toTensor();
  const int64_t later =
      is_among(facts.name, {"aten::layer_norm", "aten::rms_norm"}) ? 0 : output.dim() - 2;
  for (const size_t i : {0, 1}) {
    if (holds_tensor(affine[i])) {
      const at::Tensor& given = affine[i].toTensor();
      const auto values = is_parameter(affine[i]) ? moved(given, axis, output.dim(), later)
                                                  : with_later_dims(given, later);
      i == 0 ? output.mul_(values) : output.add_(values);
    }
  }
}

void RowRun::run_pointwise(const c10::OperatorHandle& op, torch::jit::Stack* stack,
                           Arguments traced) {
  // The rows are those of the largest other argument.
  const auto rank = [&](const c10::IValue& value) {
    return holds_tensor(value) && !is_parameter(value) ? value.toTensor().dim() : -1;
  };
  c10::IValue& partner = *std::ranges::max_element(traced, {}, rank);
  const auto arguments = std::span(*stack).last(traced.size());
  for (c10::IValue& argument : arguments) {
    if (!is_parameter(argument)) {
      continue;
    }
    const at::Tensor view = argument.toTensor();
    if (rank(partner) < std::max<int64_t>(view.dim(), 1)) {
      refuse(view,
             "the model changes it with " + op.schema().name() + " before it meets the batch");
    }
    const RowAxis axis = claim(partner, view);
    argument = moved(view, axis, partner.toTensor().dim());
  }
  op.callBoxed(stack);
}

RowAxis RowRun::claim(c10::IValue& input, const at::Tensor& parameter) {
  read_a_parameter_ = true;
  at::Tensor tensor = input.toTensor();
  RowAxis axis = axes_.of(tensor);
  const size_t place = views_.place_of(parameter).value_or(0);
  const int64_t first = tensor.dim() > 0 ? tensor.size(0) : 0;
  if (rows_ == 1 && first > 0) {
    axis = {.dim = 0, .size = first, .inner = first};
  } else if (axis.is_shared() && (first == rows_ || (first == 1 && tensor.dim() > 1))) {
    auto shape = tensor.sizes().vec();
    shape[0] = rows_;
    tensor = tensor.expand(shape);
    axis = axes_.assume_first_dim(place);
  }
  if (!axis.is_known()) {
    refuse(parameter, c10::str("it meets a tensor of shape ", tensor.sizes(),
                               " that cannot be traced to the ", rows_, " rows of the batch"));
  }
  axis.perturbed_by = place;
  input = tensor.alias();
  axes_.note(input.toTensor(), axis);
  return axis;
}

at::Tensor RowRun::moved(const at::Tensor& view, const RowAxis& axis, int64_t dims,
                         int64_t later_dims) {
  const OwnArithmetic own_arithmetic;
  const size_t place = views_.place_of(view).value_or(0);
  const at::Tensor& parameter = setting_.weights.parameter(place);
  at::Tensor& all = moved_[place];
  if (!all.defined()) {
    const Request& request = setting_.request;
    std::vector<at::Tensor> by_step;
    for (const double step : request.stencil.steps) {
      by_step.push_back(request.moved(parameter, chunk_, place, step));
    }
    by_step.push_back(parameter.expand_as(by_step.front()));
    all = at::stack(by_step).index({step_number_of_row_, member_of_row_}).contiguous();
  }

  auto shape = with_later_dims(view, later_dims).sizes().vec();
  shape.insert(shape.begin(), dims - std::ssize(shape), 1);
  if (c10::multiply_integers(at::IntArrayRef(shape).slice(0, axis.dim + 1)) != 1) {
    refuse(view, "it runs along the rows of the batch");
  }
  shape[axis.dim] = axis.size;
  const auto each = view.is_same(parameter) ? all : views_.same_view_of_each(all, view);
  const auto rows = each.reshape({1, rows_, 1, -1})
                        .expand({axis.size / (rows_ * axis.inner), -1, axis.inner, -1});
  return rows.reshape(shape);
}

const at::Tensor& RowRun::factors(size_t place) {
  at::Tensor& own = factors_[place];
  if (!own.defined()) {
    own = chunk_.parts[place]->factors().index_select(0, member_of_row_);
    own.narrow(2, 0, setting_.weights.parameter(place).size(0)).mul_(step_of_row_.view({-1, 1, 1}));
  }
  return own;
}

}  // namespace fwdgrad::detail
