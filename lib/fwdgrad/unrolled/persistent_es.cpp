#include "fwdgrad/unrolled/persistent_es.h"

#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <c10/core/InferenceMode.h>
#include <torch/serialize/archive.h>

#include <array>

#include "fwdgrad/estimator/told.h"
#include "fwdgrad/noise/scaled.h"
#include "fwdgrad/run/member_windows.h"
#include "fwdgrad/runtime/archive.h"
#include "fwdgrad/runtime/copies.h"
#include "fwdgrad/runtime/own_arithmetic.h"
#include "fwdgrad/unrolled/carried_noise.h"

namespace fwdgrad {
namespace {

constexpr const char* kPersistentName = "fwdgrad::PersistentES";

void check_unroll(const detail::Task& task, const UnrollOptions& unroll) {
  const EstimatorOptions& options = task.options;
  TORCH_CHECK_VALUE(unroll.windows >= 1, kPersistentName,
                    ": windows, the number in an episode, must be at least 1, but is ",
                    unroll.windows, ".");
  TORCH_CHECK_VALUE(std::holds_alternative<Antithetic>(options.probe), kPersistentName,
                    ": it runs pairs of members. Set the probe to fwdgrad::Antithetic.");
  const RuleTraits rule = task.options.rule->traits();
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
  TORCH_CHECK_VALUE(
      unroll.windows != UnrollOptions::kEndless || unroll.variant != UnrollVariant::kNoiseReuse ||
          options.population >= task.weights.dimension(),
      kPersistentName, ": with noise reuse and endless episodes, the same ", options.population,
      " directions would serve for ever, and could not reach all ", task.weights.dimension(),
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
  check_unroll(detail::Task::of(estimator_), unroll_);
  running_ = at::zeros({estimator_.options().population}, at::kBool);
}

Estimate PersistentES::backward(const Unroll& unroll) {
  TORCH_CHECK_VALUE(unroll && unroll_.start, kPersistentName,
                    ": backward needs a function that runs a window, and the option start. For a "
                    "simulator that holds the states, use ask and tell.");
  const UnrollState& states = opening_states();
  const detail::OwnArithmetic own_arithmetic;
  // The runner's plain runs, which check the function and advance any buffers, start from this.
  UnrollState one_state = detail::state_of_member(states, 0);
  const Objective plain([&] { return unroll(detail::copies_of(one_state)).loss; });
  const auto task = detail::Task::of(estimator_, plain);

  std::vector<std::optional<int64_t>> padding_rows(task.parameters.size());
  const auto [candidates, outcome] = detail::minding_weight_writes(*task.model, [&] {
    detail::LossRunner runner = task.runner();
    runner.start();
    if (!window_bytes_) {
      runner.run(*task.loss);
      window_bytes_ = runner.footprint().peak;
    }
    const detail::Chunking chunking{.size = options().chunk_size,
                                    .memory_budget = options().memory_budget};
    const Candidates asked = ask();
    const auto weights = asked.stacked();
    const detail::MemberWindows windows{.runner = runner,
                                        .unroll = unroll,
                                        .parameters = task.parameters,
                                        .weights = weights,
                                        .states = states};
    auto ran = windows.run(options().batched ? chunking.most(task.weights, *window_bytes_) : 0);
    // The state of a member that failed would spoil the buffers, so the first other one serves.
    one_state = detail::state_of_member(
        states, ran.losses.isfinite().to(at::kInt).argmax().item<int64_t>());
    runner.commit(ran.losses.view({-1, 2}).diff().div(2 * sigma()));
    for (size_t place = 0; place < padding_rows.size(); ++place) {
      padding_rows[place] = runner.padding_row(place);
    }
    return std::pair(asked, std::move(ran));
  });

  Estimate estimate = finish(candidates, outcome.losses, outcome.states, padding_rows);
  estimate.loop_reason = outcome.loop_reason;
  detail::warn_of_fallbacks(*task.model, estimate, options().batched);
  return estimate;
}

Candidates PersistentES::ask() const {
  const detail::OwnArithmetic own_arithmetic;
  const Candidates fresh = estimator_.ask();
  return fresh.along(detail::CarriedNoise::of(*fresh.asked_->task.drawn,
                                              {.noise = noise_,
                                               .scores = scores_,
                                               .sigma_ratio = noise_sigma_ / sigma(),
                                               .continues = restarting_pairs().logical_not()},
                                              unroll_.variant));
}

at::Tensor PersistentES::restarts() const { return restarting_pairs().repeat_interleave(2); }

UnrollState PersistentES::states() const {
  TORCH_CHECK_VALUE(unroll_.start, kPersistentName, ": without a start, it keeps no states.");
  return detail::copies_of(opening_states());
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
  detail::check_state("tell", states, unroll_.start ? opening_states() : UnrollState(), /*dims=*/0);
  // Pairs restart in place, which a tensor that was made in inference mode would not allow.
  const c10::InferenceMode ordinary(false);
  const at::NoGradGuard no_graph;
  return finish(candidates, losses, detail::copies_of(states), /*padding_rows=*/{});
}

Estimate PersistentES::tell(const Candidates& candidates, const std::vector<double>& losses,
                            const UnrollState& states) {
  return tell(candidates, at::tensor(losses, at::kDouble), states);
}

Estimate PersistentES::finish(const Candidates& candidates, const at::Tensor& losses,
                              UnrollState states,
                              const std::vector<std::optional<int64_t>>& padding_rows) {
  const detail::Task& asked = candidates.asked_->task;
  const auto* carried = dynamic_cast<const detail::CarriedNoise*>(asked.drawn.get());
  TORCH_CHECK_VALUE(carried != nullptr, kPersistentName,
                    "::tell: the candidates are for another estimator.");
  auto scores = carried->scores();
  for (size_t place = 0; place < padding_rows.size(); ++place) {
    if (const auto row = padding_rows[place]) {
      scores[place] = scores[place].clone();
      scores[place].select(1, *row).zero_();
    }
  }
  const auto along_scores = std::make_shared<detail::HeldDirections>(asked.weights, scores);
  Estimate estimate = estimator_.tell(candidates.along(along_scores), losses);

  noise_ = carried->held();
  scores_ = carried->scores();
  noise_sigma_ = detail::sigma_of(asked.options.probe);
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
    detail::check_state("start", state, states_, /*dims=*/1);
    for (size_t place = 0; place < state.size(); ++place) {
      states_[place].narrow(0, 2 * restarting[i].item<int64_t>(), 2).copy_(state[place]);
    }
  }
  restarted_ = true;
  return states_;
}

void PersistentES::save(torch::serialize::OutputArchive& archive) const {
  detail::ArchiveHeader{.name = kPersistentName}.write(archive);
  archive.write("unroll", c10::IValue(describe_unroll(options(), unroll_)));
  detail::write_nested(archive, "estimator", estimator_);
  detail::write_tensors(archive, "noise", noise_);
  detail::write_tensors(archive, "scores", scores_);
  archive.write("noise_sigma", c10::IValue(noise_sigma_));
  archive.write("running", running_, /*is_buffer=*/true);
  detail::write_tensors(archive, "states", states_);
  archive.write("restarted", c10::IValue(restarted_));
}

void PersistentES::load(torch::serialize::InputArchive& archive) {
  detail::ArchiveHeader{.name = kPersistentName}.check(archive);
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
  noise_ = detail::read_tensors(archive, "noise");
  scores_ = detail::read_tensors(archive, "scores");
  noise_sigma_ = value_of("noise_sigma").toDouble();
  running_ = value_of("running").toTensor().cpu();
  states_ = detail::read_tensors(archive, "states");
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
