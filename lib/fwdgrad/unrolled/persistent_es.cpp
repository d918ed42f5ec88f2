#include "fwdgrad/unrolled/persistent_es.h"

#include <ATen/core/grad_mode.h>
#include <ATen/core/ivalue.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <c10/core/InferenceMode.h>
#include <torch/serialize/archive.h>

#include <algorithm>

#include "fwdgrad/noise/held.h"
#include "fwdgrad/noise/scaled.h"
#include "fwdgrad/runtime/copies.h"

namespace fwdgrad {
namespace {

constexpr const char* kPersistentName = "fwdgrad::PersistentES";

/// One window's perturbations, with the scores, which are the vectors that the slopes multiply.
class CarriedNoise final : public HeldDirections {
 public:
  CarriedNoise(const Layout& layout, std::vector<at::Tensor> noise,
               std::vector<at::Tensor> own_scores)
      : HeldDirections(layout, std::move(noise)), scores(std::move(own_scores)) {}

  std::vector<at::Tensor> scores;
};

void check_unroll(const Estimator& estimator, const UnrollOptions& unroll) {
  const EstimatorOptions& options = estimator.options();
  TORCH_CHECK_VALUE(unroll.windows >= 1, kPersistentName,
                    ": windows, the number in an episode, must be at least 1, but is ",
                    unroll.windows, ".");
  TORCH_CHECK_VALUE(std::holds_alternative<Antithetic>(options.probe), kPersistentName,
                    ": it runs pairs of members. Set the probe to fwdgrad::Antithetic.");
  const RuleTraits rule = options.rule->traits();
  const auto* scaled = dynamic_cast<const ScaledNoise*>(options.noise.get());
  TORCH_CHECK_VALUE(
      (!options.noise || (scaled != nullptr && scaled->traits().unbiased)) && !options.guide &&
          !options.guess && !rule.projects && !rule.needs_curvature && !options.split_batch &&
          options.perturb == Perturb::kWeights && options.problem_dims == 0 &&
          !options.sharding.communicator,
      kPersistentName,
      ": it perturbs the weights of one problem in one process, with standard noise or "
      "ScaledNoise whose scales do not adapt. It takes no guess, guide or split_batch, and no rule "
      "that reads more than slopes and losses.");
  const bool reuses_for_ever =
      unroll.windows == UnrollOptions::kEndless && unroll.variant == UnrollVariant::kNoiseReuse;
  const int64_t dimension = reuses_for_ever ? estimator.directions()->dimension() : 0;
  TORCH_CHECK_VALUE(
      options.population >= dimension, kPersistentName,
      ": with noise reuse and endless episodes, the same ", options.population,
      " directions would serve for ever, and could not reach all ", dimension,
      " dimensions. Give the episode a number of windows, or take the persistent variant.");
}

/// Says what a file must agree in, beside the parameters' shapes.
std::string describe_unroll(const EstimatorOptions& options, const UnrollOptions& unroll) {
  constexpr std::array kVariants{"reused", "persistent", "truncated"};
  return c10::str(options.population, " pairs with ",
                  kVariants.at(static_cast<size_t>(unroll.variant)), " noise and ",
                  unroll.start ? "a start" : "no start");
}

/// Returns what `start` does. Throws if a gradient through it would be lost.
UnrollState starting_state(const UnrollOptions& unroll) {
  const at::AutoGradMode recording(true);
  UnrollState state = unroll.start();
  for (const auto& tensor : state) {
    TORCH_CHECK_VALUE(tensor.defined(), kPersistentName, ": start gave an undefined tensor.");
    TORCH_CHECK_VALUE(!tensor.requires_grad(), kPersistentName,
                      ": start gave a tensor that requires a gradient, but start is not "
                      "perturbed. To learn the first state, make it in the first window. If it is "
                      "meant to be a constant, detach it.");
  }
  return state;
}

}  // namespace

PersistentES::PersistentES(Estimator estimator, UnrollOptions options)
    : estimator_(std::move(estimator)), unroll_(std::move(options)) {
  check_unroll(estimator_, unroll_);
  running_ = at::zeros({estimator_.options().population}, at::kBool);
}

Estimate PersistentES::backward(const Unroll& unroll) {
  TORCH_CHECK_VALUE(unroll && unroll_.start, kPersistentName,
                    ": backward needs a function that runs a window, and the option start. For a "
                    "simulator that holds the states, use ask and tell.");
  const UnrollState& states = opening_states();
  const Candidates candidates = ask();
  auto outcome = candidates.run(unroll, states);
  Estimate estimate = finish(candidates, outcome.losses, std::move(outcome.states));
  estimate.loop_reason = outcome.loop_reason;
  return estimate;
}

Candidates PersistentES::ask() const {
  const at::NoGradGuard no_graph;
  const Candidates fresh = estimator_.ask();
  const Directions& drawn = *fresh.directions();
  auto noise = drawn.members(0, drawn.population());
  for (auto& rows : noise) {
    rows = rows.to(c10::promoteTypes(rows.scalar_type(), at::kFloat));
  }
  auto scores = drawn.rescale(noise);
  TORCH_CHECK_VALUE(noise_.empty() || std::ranges::equal(noise_, noise, {}, &at::Tensor::sizes,
                                                         &at::Tensor::sizes),
                    kPersistentName,
                    ": the trainable parameters have changed since the last window. Other ones "
                    "need a new PersistentES.");

  // A perturbation is sigma times the noise, and a score is the noise over sigma. So the earlier
  // ones are converted to the present sigma in opposite ways.
  const double ratio = noise_sigma_ / sigma();
  const auto goes_on = restarting_pairs().logical_not().to(drawn.layout().device);
  for (size_t i = 0; unroll_.variant != UnrollVariant::kTruncated && i < noise_.size(); ++i) {
    std::vector<int64_t> by_pair(noise[i].dim(), 1);
    by_pair[0] = -1;
    const auto continues = goes_on.view(by_pair);
    const auto earlier = scores_[i].to(scores[i]).div(ratio);
    if (unroll_.variant == UnrollVariant::kNoiseReuse) {
      noise[i] = noise_[i].to(noise[i]).mul(ratio).where(continues, noise[i]);
      scores[i] = earlier.where(continues, scores[i]);
    } else {
      scores[i] = earlier.where(continues, 0).add_(scores[i]);
    }
  }
  return fresh.along(
      std::make_shared<CarriedNoise>(drawn.layout(), std::move(noise), std::move(scores)));
}

at::Tensor PersistentES::restarts() const { return restarting_pairs().repeat_interleave(2); }

UnrollState PersistentES::states() const {
  TORCH_CHECK_VALUE(unroll_.start, kPersistentName, ": without a start, it keeps no states.");
  return copies_of(opening_states());
}

void PersistentES::restart(const at::Tensor& members) {
  const int64_t count = 2 * options().population;
  TORCH_CHECK_VALUE(members.defined() && members.scalar_type() == at::kBool &&
                        members.sizes() == at::IntArrayRef(count),
                    kPersistentName, "::restart: it takes a Boolean for each of the ", count,
                    " candidates.");
  running_ = running_.logical_and(members.cpu().reshape({-1, 2}).any(1).logical_not());
  restarted_ = false;
}

Estimate PersistentES::tell(const Candidates& candidates, const at::Tensor& losses,
                            const UnrollState& states) {
  check_state("tell", states, unroll_.start ? opening_states() : UnrollState(), /*dims=*/0);
  // Pairs restart in place, which a tensor that was made in inference mode would not allow.
  const c10::InferenceMode ordinary(false);
  const at::NoGradGuard no_graph;
  return finish(candidates, losses, copies_of(states));
}

Estimate PersistentES::tell(const Candidates& candidates, const std::vector<double>& losses,
                            const UnrollState& states) {
  return tell(candidates, at::tensor(losses, at::kDouble), states);
}

Estimate PersistentES::finish(const Candidates& candidates, const at::Tensor& losses,
                              UnrollState states) {
  const auto* carried = dynamic_cast<const CarriedNoise*>(candidates.directions().get());
  TORCH_CHECK_VALUE(carried != nullptr, kPersistentName,
                    "::tell: the candidates are for another estimator.");
  const auto along_scores = std::make_shared<HeldDirections>(carried->layout(), carried->scores);
  Estimate estimate = estimator_.tell(candidates.along(along_scores), losses);

  noise_ = carried->held();
  scores_ = carried->scores;
  noise_sigma_ = candidates.sigma();
  running_ = losses.isfinite().reshape({-1, 2}).all(1).cpu();
  states_ = std::move(states);
  restarted_ = false;
  return estimate;
}

at::Tensor PersistentES::restarting_pairs() const {
  const auto restarting = running_.logical_not();
  auto flags = restarting.accessor<bool, 1>();
  const auto windows = static_cast<uint64_t>(unroll_.windows);
  const auto pairs = static_cast<uint64_t>(flags.size(0));
  for (uint64_t pair = 0; pair < pairs; ++pair) {
    // This is floor(K pair / S), in a form that cannot overflow.
    const uint64_t lead = (windows / pairs * pair) + (windows % pairs * pair / pairs);
    flags[static_cast<int64_t>(pair)] |= (step() + (unroll_.staggered ? lead : 0)) % windows == 0;
  }
  return restarting;
}

const UnrollState& PersistentES::opening_states() const {
  if (restarted_) {
    return states_;
  }
  const c10::InferenceMode ordinary(false);
  const auto restarting = restarting_pairs().nonzero();
  for (int64_t i = 0; i < restarting.size(0); ++i) {
    const UnrollState state = starting_state(unroll_);
    if (i == 0 && states_.empty()) {
      for (const auto& tensor : state) {
        const Layout::Entry entry{.shape = tensor.sizes().vec()};
        states_.push_back(tensor.new_empty(entry.stacked(2 * options().population)));
      }
    }
    check_state("start", state, states_, /*dims=*/1);
    for (size_t place = 0; place < state.size(); ++place) {
      states_[place].narrow(0, 2 * restarting[i].item<int64_t>(), 2).copy_(state[place]);
    }
  }
  restarted_ = true;
  return states_;
}

void PersistentES::save(torch::serialize::OutputArchive& archive) const {
  ArchiveHeader{.name = kPersistentName}.write(archive);
  archive.write("unroll", c10::IValue(describe_unroll(options(), unroll_)));
  write_nested(archive, "estimator", estimator_);
  write_tensors(archive, "noise", noise_);
  write_tensors(archive, "scores", scores_);
  archive.write("noise_sigma", c10::IValue(noise_sigma_));
  archive.write("running", running_, /*is_buffer=*/true);
  write_tensors(archive, "states", states_);
  archive.write("restarted", c10::IValue(restarted_));
}

void PersistentES::load(torch::serialize::InputArchive& archive) {
  ArchiveHeader{.name = kPersistentName}.check(archive);
  const auto value_of = [&](const char* key) {
    c10::IValue value;
    archive.read(key, value);
    return value;
  };
  const std::string saved = value_of("unroll").toStringRef();
  const std::string own = describe_unroll(options(), unroll_);
  TORCH_CHECK_VALUE(saved == own, kPersistentName, ": the file is for ", saved, ", but this has ",
                    own, ".");
  torch::serialize::InputArchive nested;
  archive.read("estimator", nested);
  estimator_.load(nested);
  noise_ = read_tensors(archive, "noise");
  scores_ = read_tensors(archive, "scores");
  noise_sigma_ = value_of("noise_sigma").toDouble();
  running_ = value_of("running").toTensor().cpu();
  states_ = read_tensors(archive, "states");
  restarted_ = value_of("restarted").toBool();
}

torch::serialize::OutputArchive& operator<<(torch::serialize::OutputArchive& archive,
                                            const PersistentES& es) {
  es.save(archive);
  return archive;
}

torch::serialize::InputArchive& operator>>(torch::serialize::InputArchive& archive,
                                           PersistentES& es) {
  es.load(archive);
  return archive;
}

}  // namespace fwdgrad
