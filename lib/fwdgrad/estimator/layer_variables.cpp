// Activation perturbation on the torch backend. The variables are offsets, all zero, that are added
// to the outputs of the linear layers, convolutions and embeddings that the closure runs.
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>
#include <bit>

#include "fwdgrad/backends/tuned/closure_measurer.h"
#include "fwdgrad/backends/tuned/every_row.h"
#include "fwdgrad/backends/tuned/layers.h"
#include "fwdgrad/core/readout.h"
#include "fwdgrad/estimator/apply_rule.h"
#include "fwdgrad/estimator/variables.h"
#include "fwdgrad/noise/noise_tensor.h"
#include "fwdgrad/noise/sampler.h"
#include "fwdgrad/noise/standard.h"
#include "fwdgrad/rules/built_in.h"

namespace fwdgrad::detail {
namespace {

/// Returns a few subsets of the examples, `[subsets, examples]`, such that for any two examples
/// some subset holds the first and not the second. Each example is in its own choice of half the
/// subsets, and no such choice contains another (Sperner 1928): 9 subsets serve 126 examples.
at::Tensor separating_halves(int64_t examples) {
  for (int subsets = 0;; ++subsets) {
    std::vector<int64_t> choices;
    for (uint64_t bits = 0; bits < uint64_t{1} << subsets; ++bits) {
      if (std::popcount(bits) == subsets / 2) {
        choices.push_back(static_cast<int64_t>(bits));
      }
    }
    if (std::ssize(choices) >= examples) {
      const auto places = at::arange(subsets, at::kLong).unsqueeze(1);
      return at::tensor(choices).slice(0, 0, examples).bitwise_right_shift(places).bitwise_and(1) ==
             1;
    }
  }
}

/// A guess, or a noise that learns, stores a value for each perturbed output. What was stored stays
/// valid only while the same layers are perturbed, so such a step keeps to the basic ones.
bool stores_outputs(const Task& task) {
  return task.options.guess != nullptr || task.parts.learner() != nullptr;
}

class LayerVariables final : public Variables {
 public:
  explicit LayerVariables(const Task& task);

  [[nodiscard]] const Layout& layout() const override { return layout_; }
  GuessContext context() override;
  std::unique_ptr<Measurer> measurer(Request request) override {
    return std::make_unique<ClosureMeasurer>(std::move(request), loss_, task_.options.batched,
                                             riders_);
  }
  Estimate finish(std::vector<at::Tensor> gradients, const Measurement& measured) override;

 private:
  /// Runs the closure once to find its layers, and returns what `losses` does.
  at::Tensor find_layers();
  /// Each example's loss, or the one loss that the closure returns.
  [[nodiscard]] at::Tensor losses() const;
  [[nodiscard]] Closure mean_loss() const;
  /// Whether each row of every layer's output reaches only the loss in the same place.
  bool examples_are_apart(const at::Tensor& clean);
  /// Whether some of the layers that were found are basic, and some are not.
  [[nodiscard]] bool has_both_kinds() const;
  /// Notes the parameters that the loss reads other than as a layer's weight or bias.
  void find_other_parameters();
  /// Whether Gaussian noise on their values may share the passes of the offsets.
  [[nodiscard]] bool others_may_ride() const;
  [[nodiscard]] std::shared_ptr<const Directions> draw_for_others() const;
  /// Estimates their gradients, from the `slopes` if they rode, and otherwise in passes of their
  /// own.
  std::vector<at::Tensor> estimate_others(const at::Tensor& slopes);

  const Task& task_;
  LossRunner runner_;
  LayerFinder finder_;
  /// What is known of the result before the step ends.
  Estimate estimate_;
  /// The readout's, if there is one.
  at::Tensor outputs_;
  /// If examples are apart, those whose loss is finite.
  at::Tensor sound_;
  std::vector<at::Tensor> offsets_;
  std::vector<at::Tensor> others_;
  /// The noise on those, if they ride.
  std::shared_ptr<const Directions> riders_;
  /// The offsets, and then the others if they ride.
  std::vector<at::Tensor> probed_;
  std::optional<OffsetAdder> adder_;
  /// The loss as a function of those.
  Probed loss_;
  Layout layout_;
};

LayerVariables::LayerVariables(const Task& task)
    : task_(task),
      runner_(task.runner()),
      finder_(task.parameters,
              /*only_basic=*/stores_outputs(task) || task.model->needs_basic_layers),
      loss_{.runner = runner_, .closure = [this] { return losses(); }} {
  runner_.start();
  const auto clean = find_layers();
  find_other_parameters();
  for (const auto& use : finder_.uses()) {
    // A layer may take all of the examples' tokens as the rows of one matrix.
    const int64_t examples = clean.numel();
    const bool by_token = clean.dim() == 1 && !stores_outputs(task) && use.output.dim() == 2 &&
                          use.output.size(0) > examples && use.output.size(0) % examples == 0;
    const auto offset = at::zeros_like(use.output, at::MemoryFormat::Contiguous);
    offsets_.push_back(by_token ? offset.unflatten(0, {examples, -1}).variable_data() : offset);
  }
  probed_ = offsets_;
  if (others_may_ride()) {
    riders_ = draw_for_others();
    probed_.insert(probed_.end(), others_.begin(), others_.end());
  }
  loss_.tensors = probed_;
  loss_.shape = clean.sizes().vec();
  loss_.tap = &adder_.emplace(finder_, task.parameters, offsets_, [this] {
    // Only one rank may meet other layers, and it must not start again on its own.
    task_.model->needs_basic_layers = task_.ranks.communicator == nullptr && has_both_kinds();
  });
  estimate_.per_example = examples_are_apart(clean);
  if (estimate_.per_example) {
    sound_ = clean.isfinite();
  } else {
    // The layers that are not basic may be the only ones whose outputs all examples share.
    task.model->needs_basic_layers = clean.dim() == 1 && has_both_kinds();
    TORCH_CHECK(!task.model->needs_basic_layers, "the step starts again, on the basic layers");
    estimate_.shared_slope_reason =
        clean.dim() == 1 ? "they interact, as through BatchNorm in training, or that a layer's "
                           "output does not have a row for each"
                         : "the closure returns one loss, and not one for each example";
    loss_.closure = mean_loss();
    loss_.shape = {};
  }
  layout_ = Layout::of(offsets_, std::ssize(loss_.shape));
}

GuessContext LayerVariables::context() {
  std::vector<at::Tensor> outputs;
  std::vector<at::Tensor> gates;
  for (const auto& use : finder_.uses()) {
    outputs.push_back(use.output);
    gates.push_back(use.rectified ? use.output.relu().sign() : at::ones_like(use.output));
  }
  const auto loss_at = [this, outputs](const at::Tensor& position) {
    return loss_(layout_.cast(layout_.split(position - layout_.join(outputs))));
  };
  GuessContext context{
      .position = layout_.join(outputs), .loss_at = loss_at, .gate = layout_.join(gates)};
  if (outputs_.defined()) {
    context.targets = task_.readout->wanted(outputs_).to(context.position);
    context.output_error = task_.readout->error(outputs_).to(context.position);
  }
  return context;
}

Estimate LayerVariables::finish(std::vector<at::Tensor> gradients, const Measurement& measured) {
  auto& sums = estimate_.gradients;
  for (const auto& parameter : task_.parameters) {
    sums.push_back(parameter.new_zeros(parameter.sizes(), layout_.working_dtype()));
  }
  const double share = estimate_.per_example ? 1.0 / static_cast<double>(layout_.problems[0]) : 1;
  for (size_t i = 0; i < gradients.size(); ++i) {
    const LayerUse& use = finder_.uses()[i];
    const auto delta = gradients[i].reshape_as(use.output);
    use.add_gradients(sums, use.rectified ? delta.masked_fill(use.output <= 0, 0) : delta, share);
  }
  if (!others_.empty()) {
    const auto others = estimate_others(measured.slopes);
    for (size_t i = 0; i < others.size(); ++i) {
      sums[estimate_.with_weight_noise[i]] = others[i];
    }
  }
  runner_.clear_padding_rows(sums);
  runner_.commit(measured.slopes);
  return std::move(estimate_);
}

at::Tensor LayerVariables::find_layers() {
  const Readout* readout = task_.readout;
  auto found = runner_.run([&] { return readout != nullptr ? readout->run() : losses(); },
                           [&](Interposer& interposer) { interposer.taps = {&finder_}; });
  if (readout != nullptr) {
    outputs_ = found;
    found = readout->losses(found);
  }
  if (found.dim() == 1 && found.numel() > 0) {
    finder_.keep_to_examples(found.numel());
  }
  TORCH_CHECK_VALUE(
      !finder_.uses().empty(),
      "fwdgrad::Estimator: the loss runs no trainable nn::Linear, convolution or embedding, so "
      "there are no activations to perturb. Use Perturb::kWeights.");
  TORCH_CHECK_VALUE(
      (found.dim() == 1 && found.numel() > 0) || found.numel() == 1,
      "fwdgrad::Estimator: to perturb activations, the closure must return a loss for "
      "each example, or their mean, but returned the shape ",
      found.sizes(), ".");
  return found;
}

at::Tensor LayerVariables::losses() const {
  const Readout* readout = task_.readout;
  return readout != nullptr ? readout->losses(readout->run()) : (*task_.loss)();
}

Closure LayerVariables::mean_loss() const {
  return [this] { return (sound_.defined() ? losses().where(sound_, 0) : losses()).mean(); };
}

bool LayerVariables::examples_are_apart(const at::Tensor& clean) {
  const int64_t examples = clean.numel();
  if (clean.dim() != 1 || std::ranges::any_of(offsets_, [&](const at::Tensor& offset) {
        return offset.dim() < 2 || offset.size(0) != examples;
      })) {
    return false;
  }
  Stream stream{.key = task_.key.fold(Purpose::kRun).value};
  std::vector<at::Tensor> noise;
  for (const auto& offset : offsets_) {
    ++stream.tensor;
    noise.push_back(
        noise_tensor(stream, 1, offset.numel(), clean.device()).view_as(offset).to(offset));
  }
  const auto others_stay = [&](const at::Tensor& moved) {
    std::vector<at::Tensor> shifts;
    for (const auto& draw : noise) {
      shifts.push_back(draw * per_problem(moved, draw));
    }
    return clean.where(moved, loss_(shifts))
        .isclose(clean, /*rtol=*/1e-5, /*atol=*/1e-7, /*equal_nan=*/true)
        .all();
  };
  // Once a run like this one has passed every test, each step repeats only one of them. That still
  // finds at once whatever joins all examples, as BatchNorm does when training begins.
  std::vector<int64_t> run{examples, finder_.operators(), std::ssize(offsets_)};
  std::vector<int64_t>& known = task_.model->run_with_examples_apart;
  auto subsets = separating_halves(examples);
  if (known == run && subsets.size(0) > 1) {
    subsets = subsets.narrow(0, static_cast<int64_t>(stream.key % subsets.size(0)), 1);
  }
  known.clear();
  try {
    if (holds_for_every_row(subsets, clean.device(), others_stay)) {
      known = std::move(run);
    }
  } catch (const c10::ValueError&) {
    return false;  // The shift made the closure run other layers, which affects every example.
  }
  return !known.empty();
}

bool LayerVariables::has_both_kinds() const {
  const auto basic = std::ranges::count_if(finder_.uses(), &LayerUse::is_basic);
  return basic > 0 && basic < std::ssize(finder_.uses());
}

void LayerVariables::find_other_parameters() {
  for (size_t i = 0; i < task_.parameters.size(); ++i) {
    if (finder_.elsewhere(i) != LayerFinder::Elsewhere::kNowhere) {
      // Their estimate is of the gradient, so it would be out of scale with any other rule's.
      TORCH_CHECK_VALUE(task_.parts.rule->traits().unbiased,
                        "fwdgrad::Estimator: ", task_.parts.rule->name(),
                        " on activations cannot reach a parameter outside the linear layers and "
                        "convolutions, such as ",
                        task_.model->name_of(task_.parameters[i]), " of shape ",
                        task_.parameters[i].sizes(), ". Freeze it, or use Perturb::kWeights.");
      estimate_.with_weight_noise.push_back(i);
      others_.push_back(task_.parameters[i]);
    }
  }
}

bool LayerVariables::others_may_ride() const {
  // Their noise adds the square of their gradient to the variance of every offset's estimate. That
  // is little for a vector or a table, but for any other matrix it would outweigh the offsets' own.
  const auto is_light = [&](size_t place) {
    return task_.parameters[place].dim() < 2 ||
           finder_.elsewhere(place) == LayerFinder::Elsewhere::kAsTable;
  };
  const auto distribution = task_.parts.noise->traits().distribution;
  return !others_.empty() && !stores_outputs(task_) && task_.parts.rule->traits().averages &&
         distribution && has_independent_entries(*distribution) &&
         std::ranges::all_of(estimate_.with_weight_noise, is_light);
}

std::shared_ptr<const Directions> LayerVariables::draw_for_others() const {
  return draw_standard({.layout = Layout::of(others_),
                        .population = task_.options.population,
                        .key = task_.key.fold(Purpose::kResidual).value});
}

std::vector<at::Tensor> LayerVariables::estimate_others(const at::Tensor& slopes) {
  if (riders_) {
    const auto shares = usable(slopes).div(count_usable(slopes).clamp_min_(1));
    const Layout& layout = riders_->layout();
    const auto coefficients = flatten_past(shares, 1).mean(1).to(layout.working_dtype());
    return layout.split(riders_->combine(coefficients));
  }
  Task averaged = task_;
  averaged.options.coefficient_rule = nullptr;
  averaged.parts.rule = built_in_rule(MeanOfSlopes{});
  const Request request = averaged.request(draw_for_others());
  const Probed loss{.runner = runner_, .closure = mean_loss(), .tensors = others_};
  Weighed mean = apply_rule(
      averaged, request, std::make_unique<ClosureMeasurer>(request, loss, task_.options.batched));
  estimate_.loop_reason = mean.measured.loop_reason;
  return std::move(mean.gradients);
}

}  // namespace

std::unique_ptr<Variables> layer_variables(const Task& task) {
  return std::make_unique<LayerVariables>(task);
}

}  // namespace fwdgrad::detail
