// ES for an unrolled problem, such as a simulator, a recurrent network or a training run. Each
// member keeps its own state from window to window, so an update after every window sees effects
// across the whole episode, in memory that does not grow with it. These are persistent ES (Vicol,
// Metz and Sohl-Dickstein 2021, arXiv:2112.13835) and noise-reuse ES (Li et al. 2023,
// arXiv:2304.12180).
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <vector>

#include "fwdgrad/core/unroll.h"
#include "fwdgrad/estimator/estimator.h"

namespace fwdgrad {

/// Which noise a pair runs with, and which its difference of losses multiplies.
enum class UnrollVariant : uint8_t {
  /// One draw serves the whole episode, for both. It usually has the least variance.
  kNoiseReuse,
  /// Each window has a new draw, and its losses multiply the sum of the episode's draws so far.
  kPersistent,
  /// Each window has a new draw, and its losses multiply that alone. It is biased, because it
  /// misses every effect on later windows.
  kTruncated,
};

struct UnrollOptions {
  static constexpr int64_t kEndless = std::numeric_limits<int64_t>::max();

  /// K, the windows in an episode, or `kEndless`. It must be set.
  int64_t windows = 0;
  /// Returns the state in which an episode starts. It is called once for each pair that restarts,
  /// at the unperturbed parameters, and may be random. Leave it unset if a simulator holds the
  /// states.
  std::function<UnrollState()> start{};
  UnrollVariant variant = UnrollVariant::kNoiseReuse;
  /// Cuts the pairs' first episodes short, so that from then on they are spread evenly over the
  /// windows. Otherwise all pairs are in the same window.
  bool staggered = true;
};

/// Takes the place of truncated backprop in a training loop:
///
///     PersistentES es(Estimator(*net, {.population = 100, .probe = Antithetic{.sigma = 0.1}}),
///                     {.windows = 20, .start = [] { return UnrollState{torch::zeros(8)}; }});
///     optimizer.zero_grad();
///     es.backward([&](UnrollState state) { return run_one_window(net, state); });
///     optimizer.step();
///
/// While the parameters stay fixed, the sum of K successive estimates is unbiased for the gradient
/// of the episode's smoothed loss; with staggering, once the first K have passed. Updates within an
/// episode leave stale states, and add a bias that grows with the learning rate. It holds 2S
/// states, and a few times S copies of the parameters. A pair in which a loss is not finite is left
/// out, and starts a new episode.
class PersistentES {
 public:
  /// The estimator's probe must be `Antithetic`, and its population counts the pairs. It may have
  /// any distribution and rank, or a `ScaledNoise`, and any rule that reads only slopes and losses.
  PersistentES(Estimator estimator, UnrollOptions options);

  /// Runs one window for every member, in batches, and adds the estimate to each parameter's
  /// `.grad`. `unroll` is written for one member, and has the freedoms of a closure. All members
  /// share the random numbers that it draws. If it throws, the step is not used up.
  Estimate backward(const Unroll& unroll);

  /// The first half of `backward`, for a simulator: returns the weights for this window. Candidate
  /// i belongs to the same member in every window.
  [[nodiscard]] Candidates ask() const;
  /// For each candidate, whether it begins an episode with this window: bool `[2S]`, on the CPU.
  /// Both members of a pair must then be given the same state.
  [[nodiscard]] at::Tensor restarts() const;
  /// Makes the pairs of some `members`, bool `[2S]`, begin an episode with the next window. That
  /// episode lasts until the pair's next regular start. Do not call it between `ask` and `tell`.
  void restart(const at::Tensor& members);
  /// With a `start`: copies of the states in which the candidates begin this window, `[2S, ...]`.
  [[nodiscard]] UnrollState states() const;

  /// The second half. It takes a loss for each candidate, and with a `start` also the states in
  /// which they ended the window.
  Estimate tell(const Candidates& candidates, const at::Tensor& losses,
                const UnrollState& states = {});
  Estimate tell(const Candidates& candidates, const std::vector<double>& losses,
                const UnrollState& states = {});

  /// A pair that reuses its noise keeps its old sigma until its episode ends.
  [[nodiscard]] double sigma() const { return estimator_.sigma(); }
  void set_sigma(double sigma) { estimator_.set_sigma(sigma); }

  /// The number of windows run.
  [[nodiscard]] uint64_t step() const { return estimator_.step(); }
  [[nodiscard]] const EstimatorOptions& options() const { return estimator_.options(); }

  /// For `torch::save` and `torch::load`. A file holds the estimator, and each member's noise and
  /// state. One for other parameters, another population or another variant is refused.
  void save(torch::serialize::OutputArchive& archive) const;
  void load(torch::serialize::InputArchive& archive);

 private:
  /// Does the work of `tell`, and keeps `states`.
  Estimate finish(const Candidates& candidates, const at::Tensor& losses, UnrollState states);
  /// `states`, without the copy.
  const UnrollState& opening_states() const;
  [[nodiscard]] at::Tensor restarting_pairs() const;

  Estimator estimator_;
  UnrollOptions unroll_;
  /// For each parameter, the pairs' latest perturbations and the vectors that their differences of
  /// losses multiplied: `[S, ...]`. They are those for the sigma `noise_sigma_`.
  std::vector<at::Tensor> noise_;
  std::vector<at::Tensor> scores_;
  double noise_sigma_ = 1;
  /// Whether each pair has a state to go on from: bool `[S]`, on the CPU.
  at::Tensor running_;
  /// As the latest window left them. Pairs restart in them only once, as `start` may be random.
  mutable UnrollState states_;
  mutable bool restarted_ = false;
};

torch::serialize::OutputArchive& operator<<(torch::serialize::OutputArchive& archive,
                                            const PersistentES& es);
torch::serialize::InputArchive& operator>>(torch::serialize::InputArchive& archive,
                                           PersistentES& es);

}  // namespace fwdgrad
