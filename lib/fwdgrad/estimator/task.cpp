#include "fwdgrad/estimator/task.h"

#include <c10/core/InferenceMode.h>

#include <algorithm>

#include "fwdgrad/estimator/agreement.h"
#include "fwdgrad/estimator/estimator.h"
#include "fwdgrad/noise/sampler.h"
#include "fwdgrad/run/fast_pass.h"
#include "fwdgrad/runtime/own_arithmetic.h"
#include "fwdgrad/trace/script.h"

namespace fwdgrad::detail {
namespace {

/// Throws unless `directions` are what the context asks for, and what the noise's traits promise.
void check_draw(const Noise& noise, const DrawContext& context, const Directions* directions) {
  TORCH_CHECK_VALUE(directions != nullptr && directions->population() == context.population &&
                        directions->layout() == context.layout,
                    noise.name(), ": draw must return directions with the context's population, ",
                    context.population, ", and its layout.");
  const NoiseTraits traits = noise.traits();
  const Sampler* sampler = Sampler::of(*directions);
  TORCH_CHECK_VALUE(
      !traits.distribution || (sampler != nullptr && sampler->distribution == traits.distribution &&
                               sampler->factors == traits.rank),
      noise.name(),
      ": its traits name a distribution, but draw does not return draw_standard of "
      "that distribution and rank. Leave the distribution unset.");
}

/// Throws unless a member is the same when it is drawn a second time, in another chunk. Otherwise
/// slopes would be measured along one set of directions and summed along another.
void check_repeats(const Noise& noise, const DrawContext& context, const Directions& directions) {
  const int64_t last = std::min<int64_t>(context.population, 2) - 1;
  const auto together = directions.members(0, last + 1);
  const auto alone = noise.draw(context)->members(last, 1);
  for (size_t i = 0; i < alone.size(); ++i) {
    const double rounding = alone[i].element_size() < 4 ? 5e-2 : 1e-3;
    const auto gap = together[i][last].sub(alone[i][0]).norm();
    TORCH_CHECK_VALUE(!gap.gt(alone[i].norm().mul(rounding)).item<bool>(), noise.name(),
                      ": a member differs when it is drawn again. It must depend only on its own "
                      "number and the context's key, and not on the rest of its chunk or on the "
                      "global generator. Take random numbers from fwdgrad::draw_standard.");
  }
}

}  // namespace

Task Task::of(const Estimator& estimator) {
  auto parameters = estimator.trainable();
  auto weights = Layout::of(parameters, estimator.options_.problem_dims);
  Task task{.options = estimator.options_,
            .parts = *estimator.parts_,
            .parameters = std::move(parameters),
            .weights = std::move(weights),
            .model = estimator.model_,
            .key = Key{estimator.options_.seed}.fold(Purpose::kDirections).fold(estimator.step_),
            .rates = estimator.rates_,
            .directions_asked = estimator.steps_shown_.contains(estimator.step_),
            .chooses_sigma = lacks_sigma(estimator.options_.probe),
            .chosen_sigma = estimator.chosen_sigma_};
  if (task.chooses_sigma) {
    task.options.probe = with_sigma(task.options.probe, task.chosen_sigma.value);
  }
  return task;
}

Task Task::of(const Estimator& estimator, const Objective& objective) {
  Task task = of(estimator);
  task.set_objective(objective);
  return task;
}

void Task::set_objective(const Objective& objective) {
  TORCH_CHECK(!c10::InferenceMode::is_enabled(),
              "fwdgrad::Estimator: cannot run under InferenceMode, which drops tangents. Use "
              "NoGradGuard.");
  if (model->script) {
    forget_optimised_graphs(*model->script);
  }
  loss = &objective.loss_;
  perceptron = objective.perceptron_.get();
  readout = objective.readout_.get();
  ranks = ranks_of(*this);
}

std::shared_ptr<const Directions> Task::draw(const Layout& layout) const {
  if (drawn) {
    return drawn;
  }
  const DrawContext context{.layout = layout, .population = options.population, .key = key.value};
  auto directions = parts.noise->draw(context);
  if (options.noise) {
    check_draw(*parts.noise, context, directions.get());
    // Standard directions always repeat, and a noise that learns may start out with those.
    if (!*parts.noise_repeats && Sampler::of(*directions) == nullptr) {
      check_repeats(*parts.noise, context, *directions);
      *parts.noise_repeats = true;
    }
  }
  agree_on_directions(*this, *directions);
  return directions;
}

Request Task::request(std::shared_ptr<const Directions> directions) const {
  return {.directions = std::move(directions),
          .stencil = stencil_of(options.probe),
          .chunking = {.size = options.chunk_size, .memory_budget = options.memory_budget},
          .outputs = options.rule->traits().needs_curvature,
          .rounding = key.fold(Purpose::kRounding),
          .lean = rates != nullptr};
}

LossRunner::Setting Task::runner_setting(StepRestarts& restarts) const {
  LossRunner::Setting setting{
      .loss = *loss,
      .parameters = parameters,
      .model = *model,
      .takes_differences = parts.head != HeadUse::kSource && sigma_of(options.probe) > 0,
      .on_activations = options.perturb != Perturb::kWeights,
      .lean = rates != nullptr,
      .accepts_noise = options.accept_noisy_loss,
      .batched = options.batched,
      .rehearsal = rehearsal,
      .restarts = &restarts};
  // The plain runs of a lean step take the members' kernels. So both losses of a difference round
  // alike, and a plain run needs no more memory than a member's.
  if (rates && options.batched) {
    setting.prepare = [this,
                       pass = std::make_shared<std::optional<FastPass>>()](Interposer& interposer) {
      pass->emplace(interposer, Stacking{}, OffsetNoise{.parameters = parameters});
    };
  }
  return setting;
}

Resolution Task::resolution() const {
  if (sigma_of(options.probe) == 0 || options.perturb != Perturb::kWeights) {
    return {};
  }
  return {.parameters = parameters, .autocast = OwnArithmetic::callers_autocast(weights.device)};
}

}  // namespace fwdgrad::detail
