#include "fwdgrad/estimator/layer_instrument.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>
#include <bit>

#include "fwdgrad/backends/torch/every_row.h"
#include "fwdgrad/core/readout.h"
#include "fwdgrad/noise/noise_tensor.h"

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

}  // namespace

LayerInstrument::LayerInstrument(const Task& task) : Instrument(task), finder_(task.parameters) {
  const auto clean = find_layers();
  find_other_parameters();
  for (const auto& use : finder_.uses()) {
    offsets_.push_back(at::zeros_like(use.output, at::MemoryFormat::Contiguous));
  }
  Probed loss{.runner = runner(),
              .closure = [this] { return losses(); },
              .tensors = offsets_,
              .shape = clean.sizes().vec(),
              .tap = &adder_.emplace(finder_, task.parameters, offsets_)};
  meter_ = std::make_unique<ClosureMeter>(loss, task.options.batched, task.chunking());
  report().per_example = examples_are_apart(clean);
  if (report().per_example) {
    sound_ = clean.isfinite();
  } else {
    loss.closure = mean_loss();
    loss.shape = {};
    meter_ = std::make_unique<ClosureMeter>(loss, task.options.batched, task.chunking());
  }
  set_layout(Layout::of(offsets_, std::ssize(loss.shape)));
}

Measurement LayerInstrument::measure(const Directions& directions, const Stencil& stencil,
                                     const Adder& add) {
  Measurement result = meter_->measure(directions, stencil, add);
  report().loop_reason = meter_->loop_reason();
  return result;
}

GuessContext LayerInstrument::view() {
  std::vector<at::Tensor> outputs;
  std::vector<at::Tensor> gates;
  for (const auto& use : finder_.uses()) {
    outputs.push_back(use.output);
    gates.push_back(use.rectified ? use.output.relu().sign() : at::ones_like(use.output));
  }
  GuessContext context{
      .position = layout().join(outputs), .loss_at = {}, .gate = layout().join(gates)};
  if (outputs_.defined()) {
    context.targets = task().readout->wanted(outputs_).to(context.position);
    context.output_error = task().readout->error(outputs_).to(context.position);
  }
  return context;
}

at::Tensor LayerInstrument::loss_at(const at::Tensor& position) {
  return meter_->loss()(layout().cast(layout().split(position - view().position)));
}

std::vector<at::Tensor> LayerInstrument::to_parameters(std::vector<at::Tensor> gradients) {
  std::vector<at::Tensor> sums;
  for (const auto& parameter : task().parameters) {
    sums.push_back(parameter.new_zeros(parameter.sizes(), layout().working_dtype()));
  }
  const double share = report().per_example ? 1.0 / static_cast<double>(layout().problems[0]) : 1;
  for (size_t i = 0; i < gradients.size(); ++i) {
    const LayerUse& use = finder_.uses()[i];
    const auto delta = use.rectified ? gradients[i].masked_fill(use.output <= 0, 0) : gradients[i];
    sums[use.weight].add_(use.weight_gradient(delta).view_as(sums[use.weight]), share);
    if (use.bias) {
      sums[*use.bias].add_(use.bias_gradient(delta), share);
    }
  }
  estimate_other_parameters(sums);
  return sums;
}

at::Tensor LayerInstrument::find_layers() {
  const Readout* readout = task().readout;
  auto found = runner().run([&] { return readout != nullptr ? readout->run() : losses(); },
                            [&](Interposer& interposer) { interposer.taps = {&finder_}; });
  TORCH_CHECK_VALUE(!finder_.uses().empty(),
                    "fwdgrad::Estimator: the loss runs no trainable nn::Linear or nn::Conv2d, so "
                    "there are no activations to perturb. Use Perturb::kWeights.");
  if (readout != nullptr) {
    outputs_ = found;
    return readout->losses(found);
  }
  TORCH_CHECK_VALUE(
      found.dim() == 1 || found.numel() == 1,
      "fwdgrad::Estimator: to perturb activations, the closure must return a loss for "
      "each example, or their mean, but returned the shape ",
      found.sizes(), ".");
  return found;
}

at::Tensor LayerInstrument::losses() const {
  const Readout* readout = task().readout;
  return readout != nullptr ? readout->losses(readout->run()) : (*task().loss)();
}

Closure LayerInstrument::mean_loss() const {
  return [this] { return (sound_.defined() ? losses().where(sound_, 0) : losses()).mean(); };
}

bool LayerInstrument::examples_are_apart(const at::Tensor& clean) {
  const int64_t examples = clean.numel();
  if (clean.dim() != 1 || std::ranges::any_of(offsets_, [&](const at::Tensor& offset) {
        return offset.dim() < 2 || offset.size(0) != examples;
      })) {
    return false;
  }
  Stream stream{.key = task().sampler.key.fold(Purpose::kRun).value};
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
    return clean.where(moved, meter_->loss()(shifts))
        .isclose(clean, /*rtol=*/1e-5, /*atol=*/1e-7, /*equal_nan=*/true)
        .all();
  };
  try {
    return holds_for_every_row(separating_halves(examples), clean.device(), others_stay);
  } catch (const c10::ValueError&) {
    return false;  // A shift chose other layers, and so reached every example.
  }
}

void LayerInstrument::find_other_parameters() {
  for (size_t i = 0; i < task().parameters.size(); ++i) {
    if (finder_.used_elsewhere(i)) {
      TORCH_CHECK_VALUE(!std::holds_alternative<CentredRanks>(task().options.rule),
                        "fwdgrad::Estimator: CentredRanks on activations cannot reach a parameter "
                        "outside the linear layers and convolutions, and one has shape ",
                        task().parameters[i].sizes(), ". Freeze it, or use Perturb::kWeights.");
      report().with_weight_noise.push_back(i);
    }
  }
}

void LayerInstrument::estimate_other_parameters(std::vector<at::Tensor>& gradients) {
  const auto& places = report().with_weight_noise;
  if (places.empty()) {
    return;
  }
  std::vector<at::Tensor> others;
  for (const size_t place : places) {
    others.push_back(task().parameters[place]);
  }
  const Sampler sampler{.population = task().sampler.population,
                        .key = task().sampler.key.fold(Purpose::kResidual)};
  ClosureMeter meter({.runner = runner(), .closure = mean_loss(), .tensors = others},
                     task().options.batched, task().chunking());
  const Layout weights = Layout::of(others);
  const auto noise = sampler.directions(weights);
  const auto measure_some = [&](Members members, bool sums) {
    return meter.measure(SomeDirections(*noise, members), probe(), sums ? add_weighted : Adder());
  };
  const auto means =
      mean_of(shard().measure(sampler.population, probe(), /*with_sums=*/true, measure_some,
                              combiner_of(*noise, weights.members_per_chunk(task().chunking()))));
  for (size_t i = 0; i < places.size(); ++i) {
    gradients[places[i]] = means[i];
  }
  if (!report().looped()) {
    report().loop_reason = meter.loop_reason();
  }
}

}  // namespace fwdgrad::detail
