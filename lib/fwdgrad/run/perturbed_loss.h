// What the members of a population run: a closure, the tensors to perturb, and any states.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "fwdgrad/core/measurer.h"
#include "fwdgrad/core/unroll.h"
#include "fwdgrad/runtime/rounding.h"
#include "fwdgrad/trace/loss_runner.h"

namespace fwdgrad::detail {

/// The members that one run serves, and the steps of the probe that each takes in that run.
struct Served {
  Members members{};
  int64_t first_step = 0;
  int64_t steps = 1;
  /// The level of the run's vmap, or 0 if it has none.
  int64_t level = 0;
};

/// Gives each candidate a state of its own, and collects the states that the candidates end with.
class CandidateStates {
 public:
  /// `before` is `[candidates, ...]`, and each member has a candidate for each of `steps`.
  CandidateStates(const Unroll& unroll, const UnrollState& before, int64_t steps);

  /// The closure. Outside `serve`, it runs from the state of the candidate that was last chosen.
  at::Tensor run_window();
  void choose(int64_t candidate);
  /// Returns `run()`, during which the closure runs from the states of the `served` candidates.
  at::Tensor serve(const Served& served, const std::function<at::Tensor()>& run);

  [[nodiscard]] const UnrollState& after() const { return after_; }

 private:
  const Unroll& unroll_;
  const UnrollState& before_;
  int64_t steps_;
  UnrollState after_;
  UnrollState current_;
  /// Set during `serve`: the plain tensors behind the state that the window returned.
  std::optional<std::vector<Unwrapped>> returned_;
};

struct PerturbedLoss {
  LossRunner& runner;
  Closure closure;
  at::TensorList tensors{};
  /// The shape of what the closure returns. If it is empty, any one value will do.
  std::vector<int64_t> shape{};
  Tap* tap = nullptr;
  /// The unperturbed loss, if it is already known.
  at::Tensor centre{};
  CandidateStates* states = nullptr;

  /// Runs the closure with each of `tensors` replaced by its stand-in.
  at::Tensor operator()(at::TensorList stand_ins) const;
  /// Runs the closure under an interposer that `prepare` has set up.
  at::Tensor run(const std::function<void(Interposer&)>& prepare,
                 const std::optional<Served>& served = {}) const;
};

/// The base of the ways to run a closure's members.
class ClosureEvaluator : public Evaluator {
 public:
  /// The unperturbed weights are the candidate that follows those of the whole population.
  at::Tensor centre() override {
    return loss.centre.defined()
               ? loss.centre
               : loss.run({}, Served{.members = {.first = request.everyone().count}});
  }

 protected:
  ClosureEvaluator(const PerturbedLoss& perturbed, const Request& asked)
      : loss(perturbed), request(asked) {}

  const PerturbedLoss& loss;
  const Request& request;
};

}  // namespace fwdgrad::detail
