#include "fwdgrad/trace/weight_survey.h"

#include <algorithm>

#include "fwdgrad/core/reduction.h"
#include "fwdgrad/noise/reduced_draw.h"
#include "fwdgrad/run/offsets.h"
#include "fwdgrad/run/stacking.h"
#include "fwdgrad/trace/interposer.h"

namespace fwdgrad::detail {
namespace {

constexpr const char* kNotWorthIt = "the noise saved would not repay the factorisation";

}  // namespace

bool WeightSurvey::may_repay(at::TensorList parameters, int64_t population) {
  int64_t values = 0;
  for (const auto& parameter : parameters) {
    values += unfit_for_offsets(parameter).empty() ? parameter.numel() : 0;
  }
  return values >= kLeastNormalsSpared / population;
}

void WeightSurvey::start() {
  views_ = WeightViews(parameters_);
  findings_.clear();
  for (const auto& parameter : parameters_) {
    findings_.push_back({.dense_reason = unfit_for_offsets(parameter)});
  }
  varying_.clear();
  latest_.reset();
}

void WeightSurvey::see(const Call& call) {
  if (views_.follow(call.facts, call.arguments, call.results)) {
    return;
  }
  const auto found = LayerCall::of(call.facts, call.arguments, views_);
  if (found && found->part && findings_[found->part->place].dense_reason.empty()) {
    refuse(found->part->place, admit(*found, *found->part, call));
  }
  for (size_t argument = 0; argument < call.arguments.size(); ++argument) {
    const bool is_weight = found && found->part && argument == found->weight;
    for_each_tensor(call.arguments.subspan(argument, 1), [&](const at::Tensor& tensor) {
      if (const auto place = views_.place_of(tensor)) {
        refuse(*place, is_weight ? "" : read_through(call.facts.name));
      }
    });
  }
  if (aim_.reduces && !aim_.dual) {
    note_what_varies(call);
  }
}

bool WeightSurvey::varies(const at::Tensor& tensor) const {
  return views_.place_of(tensor) || varying_.contains(Unwrapped(tensor).memory());
}

void WeightSurvey::note_what_varies(const Call& call) {
  bool any = false;
  for_each_tensor(call.arguments, [&](const at::Tensor& tensor) { any |= varies(tensor); });
  if (!any) {
    return;
  }
  // Forgetting freed memory at every operator would be slow if the closure keeps much of it.
  if (varying_.size() >= 2 * varying_when_pruned_) {
    std::erase_if(varying_, [](const auto& entry) { return entry.second.expired(); });
    varying_when_pruned_ = varying_.size();
  }
  for_each_tensor(call.results, [&](const at::Tensor& result) {
    if (const Unwrapped plain(result); plain.memory() != nullptr) {
      varying_.try_emplace(plain.memory(), plain.value.storage().getWeakStorageImpl());
    }
  });
}

void WeightSurvey::finish() {
  latest_.reset();  // It would otherwise look as if the closure had kept it.
  if (!aim_.reduces) {
    return;
  }
  int64_t saved = 0;
  for (size_t place = 0; place < findings_.size(); ++place) {
    const Surveyed& found = findings_[place];
    if (found.uses.empty()) {
      refuse(place, "no layer takes it");
    } else {
      saved += parameters_[place].numel() - (found.rows * found.matrix.outputs) -
               (found.indices * found.matrix.inputs);
    }
  }
  for (size_t place = 0; saved < kLeastNormalsSpared / aim_.population && place < findings_.size();
       ++place) {
    refuse(place, kNotWorthIt);
  }
}

void WeightSurvey::refuse(size_t place, const std::string& reason) {
  if (!reason.empty() && findings_[place].dense_reason.empty()) {
    findings_[place] = {.dense_reason = reason};
  }
}

std::string WeightSurvey::admit(const LayerCall& found, const WeightPart& part, const Call& call) {
  if (call.interposer.in_fused_operator()) {
    return "a fused operator, such as an LSTM, takes it whole";
  }
  if (!Stacking{.dual = aim_.dual}.may_answer(parameters_.front().device())) {
    return "its layer runs under autocast, with gradients off, or inside the loss's own transform";
  }
  if (found.layer.window.groups > 1) {
    return "its convolution has groups";
  }
  if (!aim_.reduces) {
    return "";
  }
  const at::Tensor& output = call.results[0].toTensor();
  return admit_to_reduced_draw({.layer = found.layer,
                                .part = part,
                                .input = call.arguments[found.input].toTensor(),
                                .rows = output.numel() / output.size(found.layer.channels())});
}

std::string WeightSurvey::admit_to_reduced_draw(Surveyed::Use use) {
  const at::Tensor& parameter = parameters_[use.part.place];
  Surveyed& found = findings_[use.part.place];
  const bool looks_up = use.layer.kind == Layer::Kind::kLookup;
  const int64_t writes = use.input.is_inference() ? 0 : use.input._version();
  const bool repeats = use.input.is_same(latest_) && writes == latest_writes_;
  if (!aim_.dual && varies(use.input)) {
    return "under ES, the layer's inputs differ between members";
  }
  if (use.layer.window.size.size() > 2) {
    return "its convolution has three dimensions";
  }
  // The rows of a table count as the matrix's outputs, as they are for a layer that is tied to it.
  const bool whole = use.part.rows == parameter.size(0);
  const auto matrix = WeightMatrix::of(parameter.sizes(), use.part.rows_are_inputs && !looks_up);
  if ((use.part.rows_are_inputs && !whole) || (looks_up && !use.part.rows_are_inputs) ||
      (!found.uses.empty() && matrix.is_transpose != found.matrix.is_transpose)) {
    return "its layers take it both ways round, or take a part of it as their inputs";
  }
  found.matrix = matrix;

  const Surveyed::Use* before = found.uses.empty() ? nullptr : &found.uses.back();
  if (repeats && before != nullptr && before->input.is_same(latest_copy_) &&
      before->layer == use.layer) {
    use.first = before->first;
  } else {
    int64_t& total = looks_up ? found.indices : found.rows;
    use.first = std::exchange(total, total + use.rows);
  }
  const int64_t outputs = matrix.outputs;
  const int64_t inputs = matrix.inputs;
  if (found.rows > inputs || 2 * found.indices > outputs) {
    return looks_up ? "the batch looks up more than half as many rows as it has"
                    : "the batch has more rows than the layer has inputs";
  }
  // The inputs, their factors and a member's noise must take no more memory than a dense member.
  const bool fits = found.rows * ((2 * inputs) + found.rows + outputs) <= 3 * inputs * outputs;
  if (!looks_up && !(fits && ReducedDraw::pays(found.rows, inputs, outputs, aim_.population))) {
    return kNotWorthIt;
  }
  if (!repeats) {
    latest_ = use.input;
    latest_writes_ = writes;
    latest_copy_ = use.input.clone();
  }
  use.input = latest_copy_;
  found.uses.push_back(std::move(use));
  return "";
}

}  // namespace fwdgrad::detail
