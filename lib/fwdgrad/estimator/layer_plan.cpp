#include "fwdgrad/estimator/layer_plan.h"

#include <ATen/TensorOperators.h>

#include <cmath>

#include "fwdgrad/core/readout.h"
#include "fwdgrad/noise/sampler.h"

namespace fwdgrad::detail {
namespace {

using Unit = LossCredit::Unit;

/// A guess, or a noise that learns, stores a value for each perturbed output. What was stored stays
/// valid only while the same layers are perturbed, so such a step keeps to the basic ones.
bool stores_outputs(const Task& task) {
  return (task.options.guess != nullptr && task.parts.head == HeadUse::kNone) ||
         task.parts.learner() != nullptr;
}

bool has_guess(const Task& task) {
  return task.options.guess && task.parts.head != HeadUse::kSource;
}

Trace::Setting trace_setting(const Task& task) {
  Trace::Setting setting{
      .records =
          [only_basic = stores_outputs(task)](const LayerUse& use, const Call& /*call*/) {
            return use.layer.window.size.size() <= 2 && (use.is_basic || !only_basic);
          },
      .keeps_outputs = has_guess(task)};
  if (task.rates) {
    setting.input_budget =
        Chunking{.memory_budget = task.options.memory_budget}.budget(task.weights.device) / 4;
  }
  return setting;
}

bool looks_up(const LayerUse& use) { return use.layer.kind == Layer::Kind::kLookup; }

bool may_have_row_for_each_example(const LayerUse& use, int64_t examples) {
  const auto& shape = use.result.shape;
  // The indices of positions may happen to be as many as the examples, but form only one row.
  return looks_up(use) ? shape.size() > 2 && shape[0] == examples
                       : std::ssize(shape) + use.layer.channels() > 0 && shape[0] % examples == 0;
}

bool has_row_for_each_token(const LayerUse& use, const LossCredit& credit) {
  const auto& shape = use.result.shape;
  if (use.layer.channels() != -1 || shape.size() < 2) {
    return false;
  }
  return shape.size() == 2 ? !looks_up(use) && shape[0] == credit.count()
                           : shape[0] == credit.examples() && shape[1] == credit.tokens();
}

}  // namespace

LayerPlan::LayerPlan(const Task& task, LossRunner& runner)
    : task_(task),
      runner_(runner),
      trace_(task.parameters, trace_setting(task)),
      stream_(trace_, task.model->stream_end),
      proof_(trace_, *task.model) {
  runner_.start();
  find_layers();
  if (task.parts.head != HeadUse::kNone) {
    find_stream_gradient();
  }
  if (task.parts.head == HeadUse::kSource) {
    trace_.drop_uses([&](const LayerUse& use) {
      return stream_.covers(use) ? OtherRead::kNone : OtherRead::kAny;
    });
  } else {
    choose_credit();
    drop_narrow_layers();
    choose_riders();
  }
  layout_ = {.entries = {}, .problems = credit_.problems(), .device = task.weights.device};
  for (const auto& use : uses()) {
    layout_.entries.push_back(offset_for(use));
  }
  if (uses().empty()) {
    layout_.entries.push_back({.shape = {1}, .dtype = task.weights.working_dtype()});
  }
}

std::vector<size_t> LayerPlan::with_weight_noise() const {
  std::vector<size_t> places;
  for (size_t place = 0; task_.parts.head != HeadUse::kSource && place < task_.parameters.size();
       ++place) {
    if (trace_.other_read(place) != OtherRead::kNone) {
      // Weight noise estimates the gradient, which would be out of scale with any other rule's
      // result.
      const RuleTraits rule = task_.options.rule->traits();
      const at::Tensor& parameter = task_.parameters[place];
      TORCH_CHECK_VALUE(rule.unbiased || rule.averages,
                        "fwdgrad::Estimator: ", task_.options.rule->name(),
                        " on activations cannot reach a parameter outside the linear layers and "
                        "convolutions, such as ",
                        task_.model->name_of(parameter), " of shape ", parameter.sizes(),
                        ". Freeze it, or use Perturb::kWeights.");
      places.push_back(place);
    }
  }
  return places;
}

void LayerPlan::give_up(size_t number) { trace_.note_other_read(uses()[number], OtherRead::kAny); }

at::Tensor LayerPlan::stream_gradient(const LayerUse& use) const {
  const double share = static_cast<double>(credit_.count()) / static_cast<double>(clean_.numel());
  return stream_.covers(use) ? stream_.gradient(use, share) : at::Tensor();
}

at::Tensor LayerPlan::losses() const {
  return task_.readout != nullptr ? task_.readout->run_to_losses() : (*task_.loss)();
}

void LayerPlan::find_layers() {
  const Readout* readout = task_.readout;
  const auto followed = [&] {
    auto result = readout != nullptr ? readout->run() : losses();
    const bool has_tokens = readout != nullptr && readout->token_weights.defined();
    if (const at::Tensor& shaped = has_tokens ? readout->token_weights : result;
        shaped.defined() && shaped.dim() > 0) {
      proof_.conclude(result, shaped.size(0));
    }
    return result;
  };
  clean_ = runner_.run(followed, [&](Interposer& interposer) {
    interposer.taps = {&trace_};
    if (task_.parts.head != HeadUse::kNone) {
      interposer.taps.push_back(&stream_);
    }
    if (task_.parts.head != HeadUse::kSource && discount_of(task_.options.credit) == 1) {
      interposer.taps.push_back(&proof_);
    }
  });
  if (readout != nullptr) {
    // The outputs may be the step's largest tensor.
    outputs_ = has_guess(task_) ? clean_.detach() : at::Tensor();
    const at::AutoGradMode with_graph(stream_.recorded_head());
    clean_ = readout->by_token(readout->losses(clean_));
  }
}

void LayerPlan::find_stream_gradient() {
  if (!stream_.recorded_head() && stream_.exists()) {
    find_layers();
  }
  TORCH_CHECK_VALUE(stream_.recorded_head(),
                    "fwdgrad::HeadBackpropGuess: the loss has no residual stream, or not the same "
                    "in each call. It needs linear layers whose outputs are added to a running "
                    "sum, as in a transformer. For other models, use own credit and no guess.");
  stream_.backpropagate(clean_);
  clean_ = clean_.detach();
  TORCH_CHECK_VALUE(
      std::ranges::any_of(uses(), [&](const LayerUse& use) { return stream_.takes(use); }),
      "fwdgrad::HeadBackpropGuess: no trainable linear layer writes into the residual stream. "
      "Train the last layer of each attention and feed-forward block, with LoRA by giving those "
      "layers plain adapters. Or use own credit and no guess.");
}

void LayerPlan::choose_credit() {
  credit_ = LossCredit(task_.options.credit, clean_);
  keep_to_problems();
  if (credit_.unit() == Unit::kBatch) {
    shared_slope_reason_ = "the closure returns one loss, and not one for each example";
    return;
  }
  // A closure that returns a classifier's logits by mistake must not pass for one of tokens.
  const auto has_tokens = [&](const LayerUse& use) { return use.places() > credit_.examples(); };
  TORCH_CHECK_VALUE(credit_.tokens() == 1 || std::ranges::any_of(uses(), has_tokens),
                    "fwdgrad::Estimator: the closure returned the shape ", clean_.sizes(),
                    ", but its layers have one output for each example, and no tokens. Return a "
                    "loss for each example.");
  if (!std::holds_alternative<ExampleCredit>(task_.options.credit)) {
    TORCH_CHECK_VALUE(has_row_for_each_problem(), "fwdgrad::Estimator: the closure returned ",
                      clean_.numel(),
                      " losses, but a layer's output does not have a row for each. If they are "
                      "those of tokens, give them the shape [examples, tokens].");
    drop_misordered_layers();
  }
  const auto credit_holds = [&] {
    return has_row_for_each_problem() &&
           (discount_of(task_.options.credit) < 1 || reach_tests().credit_is_unbiased());
  };
  if (credit_holds()) {
    return;
  }
  TORCH_CHECK_VALUE(credit_.unit() == Unit::kExample,
                    "fwdgrad::CausalCredit: at a discount of 1 it promises no bias, but here a "
                    "token affects an earlier token's loss, or another example's. Use "
                    "ExampleCredit, or accept a bias with a discount below 1.");
  // The layers that are not basic may be the only ones whose outputs all examples share.
  if (const auto basic = std::ranges::count_if(uses(), &LayerUse::is_basic);
      basic > 0 && basic < std::ssize(uses())) {
    trace_.drop_uses(
        [](const LayerUse& use) { return use.is_basic ? OtherRead::kNone : OtherRead::kAny; });
    if (credit_holds()) {
      return;
    }
  }
  credit_ = LossCredit();
  shared_slope_reason_ =
      "they interact, as through BatchNorm in training, or that a layer's output does not have a "
      "row for each";
}

void LayerPlan::keep_to_problems() {
  const bool by_token = credit_.unit() == Unit::kToken;
  const bool found_any = !uses().empty();
  trace_.drop_uses([&](const LayerUse& use) {
    if (by_token ? has_row_for_each_token(use, credit_)
                 : credit_.unit() == Unit::kBatch || use.is_basic ||
                       may_have_row_for_each_example(use, credit_.examples())) {
      return OtherRead::kNone;
    }
    return looks_up(use) ? OtherRead::kTable : OtherRead::kAny;
  });
  TORCH_CHECK_VALUE(!uses().empty() || !by_token || !found_any,
                    "fwdgrad::Estimator: the losses have the shape ", clean_.sizes(),
                    ", but no trainable layer has an output for each of those tokens, with the "
                    "examples first. If the loss leaves out a position, such as the last, keep it "
                    "and give it an ignored label.");
  TORCH_CHECK_VALUE(
      !uses().empty(),
      "fwdgrad::Estimator: the loss runs no trainable nn::Linear, convolution or embedding, so "
      "there are no activations to perturb. Use Perturb::kWeights.");
}

void LayerPlan::drop_misordered_layers() {
  const auto is_ambiguous = [&](const LayerUse& use) {
    const auto& shape = use.result.shape;
    return use.layer.kind == Layer::Kind::kLinear &&
           (shape.size() == 2 ? shape[0] > credit_.examples() : shape[0] == shape[1]);
  };
  if (std::ranges::none_of(uses(), is_ambiguous) ||
      reach_tests().keeps_examples_apart(is_ambiguous)) {
    return;
  }
  trace_.drop_uses(
      [&](const LayerUse& use) { return is_ambiguous(use) ? OtherRead::kAny : OtherRead::kNone; });
  TORCH_CHECK_VALUE(!uses().empty(),
                    "fwdgrad::Estimator: this credit needs layers whose outputs have the examples "
                    "first, but noise on one example's rows reaches another example's loss. Use "
                    "ExampleCredit.");
}

ReachTests LayerPlan::reach_tests() const {
  return {.loss = {.runner = runner_,
                   .closure = [this] { return losses(); },
                   .shape = clean_.sizes().vec()},
          .clean = clean_,
          .trace = trace_,
          .credit = credit_,
          .key = task_.key.fold(Purpose::kRun),
          .examples_are_apart = proof_.holds()};
}

bool LayerPlan::has_row_for_each_problem() const {
  return std::ranges::all_of(uses(), [&](const LayerUse& use) {
    const auto shape = offset_for(use).shape;
    return shape.size() > 1 && shape[0] == credit_.count();
  });
}

void LayerPlan::drop_narrow_layers() {
  if (!allows_riders()) {
    return;
  }
  // An estimate's variance grows with the number of noise values that one slope has to weigh.
  const double share = credit_.slopes_added() / static_cast<double>(credit_.count());
  std::vector<double> outputs(task_.parameters.size());
  for (const auto& use : uses()) {
    outputs[use.weight.place] += looks_up(use) ? 0 : share * static_cast<double>(use.result.size());
  }
  trace_.drop_uses([&](const LayerUse& use) {
    const auto weights = static_cast<double>(task_.parameters[use.weight.place].numel());
    return outputs[use.weight.place] > weights ? OtherRead::kNarrowLayer : OtherRead::kNone;
  });
  if (uses().empty()) {
    credit_ = LossCredit();
  }
}

void LayerPlan::choose_riders() {
  // A rider adds the square of its gradient to the variance of every offset's estimate. That is
  // little for a vector or a table. On a matrix with p inputs, noise of size 1 / sqrt(p) does as
  // much as an offset of size 1.
  double inputs = 0;
  double layers = 0;
  for (const auto& use : uses()) {
    if (!looks_up(use)) {
      inputs += static_cast<double>(use.weight.of(task_.parameters[use.weight.place]).size(1));
      ++layers;
    }
  }
  riders_ = with_weight_noise();
  for (const size_t place : riders_) {
    const OtherRead way = trace_.other_read(place);
    const bool is_light = task_.parameters[place].dim() < 2 || way == OtherRead::kTable;
    // A matrix that is not narrow has so many weights that it needs slopes to itself.
    const bool needs_passes = !is_light && way == OtherRead::kAny && layers > 0;
    if (needs_passes || !allows_riders()) {
      riders_.clear();
      rider_scales_.clear();
      return;
    }
    rider_scales_.push_back(is_light || layers == 0 ? 1 : std::sqrt(layers / inputs));
  }
}

bool LayerPlan::allows_riders() const {
  const auto distribution = task_.parts.noise->traits().distribution;
  return task_.options.guess == nullptr && task_.parts.learner() == nullptr &&
         task_.options.rule->traits().averages && distribution &&
         has_independent_entries(*distribution);
}

Layout::Entry LayerPlan::offset_for(const LayerUse& use) const {
  // A layer may take all of the examples' tokens as the rows of one matrix. The state that a guess
  // or a noise stores has one slope for such a layer.
  const int64_t problems = credit_.count();
  const auto& shape = use.result.shape;
  const bool joins_examples = credit_.unit() == Unit::kExample && shape.size() == 2 &&
                              shape[0] % problems == 0 &&
                              (clean_.dim() == 2 || !stores_outputs(task_));
  if (joins_examples || credit_.unit() == Unit::kToken) {
    return {.shape = {problems, use.result.size() / problems}, .dtype = use.result.dtype};
  }
  return use.result;
}

}  // namespace fwdgrad::detail
