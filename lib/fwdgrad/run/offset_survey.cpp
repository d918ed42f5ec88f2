#include "fwdgrad/run/offset_survey.h"

#include <iterator>
#include <ranges>

#include "fwdgrad/noise/reduced_draw.h"
#include "fwdgrad/run/fast_pass.h"
#include "fwdgrad/trace/trace.h"

namespace fwdgrad::detail {
namespace {

constexpr const char* kNotAnswered =
    "its layer runs with gradients off, or inside the loss's own transform";

/// Adds `use` to the inputs `found` for a parameter of `shape`, or returns why the parameter cannot
/// take the reduced draw. `last_input` is the input of the parameter's previous use.
std::string admit(LayerInputs& found, const LayerUse& use, at::IntArrayRef shape,
                  const at::Tensor& last_input, int64_t population) {
  if (use.layer.window.size.size() > 2 || use.layer.window.groups > 1) {
    return "its convolution has groups, or three dimensions";
  }
  // The rows of a table count as the matrix's outputs, as they are for a layer that is tied to it.
  const bool looks_up = use.layer.kind == Layer::Kind::kLookup;
  const bool transposed = use.weight.rows_are_inputs;
  const auto matrix = WeightMatrix::of(shape, transposed && !looks_up);
  if ((transposed && use.weight.rows != shape[0]) || (looks_up && !transposed) ||
      (!found.uses.empty() && matrix.is_transpose != found.matrix.is_transpose)) {
    return "its layers take it both ways round, or take a part of it as their inputs";
  }
  found.matrix = matrix;
  const bool repeats = use.input.defined() && use.input.is_same(last_input) &&
                       found.uses.back().traced.layer == use.layer;
  int64_t& total = looks_up ? found.indices : found.rows;
  found.uses.push_back(
      {.traced = use,
       .first = repeats ? found.uses.back().first : std::exchange(total, total + use.places())});

  const auto [outputs, inputs, is_transpose] = matrix;
  if (looks_up) {
    return 2 * found.indices > outputs ? "the batch looks up more than half as many rows as it has"
                                       : "";
  }
  const std::string reason = ReducedDraw::dense_reason(found.rows, inputs, outputs, population);
  // The inputs, their factors and a member's noise must take no more memory than a dense member.
  const bool fits = found.rows * ((2 * inputs) + found.rows + outputs) <= 3 * inputs * outputs;
  return reason.empty() && !fits ? kNotWorthIt : reason;
}

/// Gives the reduced draw the inputs that `trace` kept, or refuses it if it would save little.
void finish_reduced_draw(OffsetSurvey& survey, const Trace& trace, int64_t population) {
  std::vector<size_t> taken(survey.inputs.size());
  for (const LayerUse& use : trace.uses()) {
    survey.inputs[use.weight.place].uses[taken[use.weight.place]++].traced.input = use.input;
  }
  int64_t saved = 0;
  for (size_t place = 0; place < survey.inputs.size(); ++place) {
    const LayerInputs& found = survey.inputs[place];
    if (std::string& reason = survey.dense_reasons[place]; reason.empty() && found.uses.empty()) {
      reason = "no layer takes it";
    } else if (reason.empty()) {
      saved += trace.parameters()[place].numel() - (found.rows * found.matrix.outputs) -
               (found.indices * found.matrix.inputs);
    }
  }
  if (saved < kLeastNormalsSpared / population) {
    std::ranges::replace(survey.dense_reasons, std::string(), std::string(kNotWorthIt));
  }
}

}  // namespace

std::string unfit_for_offsets(const at::Tensor& parameter) {
  return parameter.dim() < 2 ? "it is not a matrix" : "";
}

OffsetSurvey OffsetSurvey::of(const PerturbedLoss& loss, const Request& request,
                              const std::function<void(Interposer&)>& prepare) {
  const bool reduces = request.directions->factor_layout() == nullptr;
  const bool dual = request.stencil.steps.empty();
  const int64_t population = request.directions->population();
  OffsetSurvey survey{.dense_reasons = {}, .inputs = std::vector<LayerInputs>(loss.tensors.size())};
  std::ranges::transform(loss.tensors, std::back_inserter(survey.dense_reasons), unfit_for_offsets);

  std::optional<Trace> trace;
  const auto records = [&](const LayerUse& use, const Call& call) {
    const size_t place = use.weight.place;
    std::string& reason = survey.dense_reasons[place];
    if (!reason.empty() || !trace->other_reader(place).empty()) {
      return false;
    }
    reason = Stacking{.dual = dual}.may_answer() ? "" : kNotAnswered;
    if (reason.empty() && reduces) {
      const auto uses = std::views::reverse(trace->uses());
      const auto last = std::ranges::find(
          uses, place, [](const LayerUse& earlier) { return earlier.weight.place; });
      reason = !dual && trace->depends_on_parameters(call.arguments[use.input_argument].toTensor())
                   ? kInputsDiffer
                   : admit(survey.inputs[place], use, loss.tensors[place].sizes(),
                           last == uses.end() ? at::Tensor() : last->input, population);
    }
    return reduces && reason.empty();
  };
  trace.emplace(loss.tensors,
                Trace::Setting{.records = records, .follows_dependence = reduces && !dual});
  loss.run([&](Interposer& interposer) {
    interposer.taps.push_back(&*trace);
    prepare(interposer);
  });

  for (size_t place = 0; place < survey.inputs.size(); ++place) {
    if (survey.dense_reasons[place].empty() && !trace->other_reader(place).empty()) {
      survey.dense_reasons[place] = read_through(trace->other_reader(place));
    }
  }
  if (reduces) {
    finish_reduced_draw(survey, *trace, population);
  }
  return survey;
}

}  // namespace fwdgrad::detail
