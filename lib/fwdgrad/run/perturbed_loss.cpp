#include "fwdgrad/run/perturbed_loss.h"

#include <c10/util/ScopeExit.h>

#include "fwdgrad/run/stacking.h"
#include "fwdgrad/runtime/copies.h"

namespace fwdgrad::detail {

CandidateStates::CandidateStates(const Unroll& unroll, const UnrollState& before, int64_t steps)
    : unroll_(unroll), before_(before), steps_(steps), after_(copies_of(before)) {
  choose(0);
}

at::Tensor CandidateStates::run_window() {
  const UnrollResult result = unroll_(copies_of(current_));
  check_state("the window", result.state, before_, /*dims=*/1);
  if (returned_) {
    // These are copies because the state may be a tensor whose changes the runner undoes.
    const auto copies = copies_of(result.state);
    *returned_ = std::vector<Unwrapped>(copies.begin(), copies.end());
  }
  return result.loss;
}

void CandidateStates::choose(int64_t candidate) {
  current_.clear();
  for (const auto& all : before_) {
    current_.push_back(all[candidate]);
  }
}

at::Tensor CandidateStates::serve(const Served& served, const std::function<at::Tensor()>& run) {
  // Returns the served rows as `[steps, members, ...]`, which is their order in a batched pass.
  const auto rows_in = [&](const at::Tensor& all) {
    return all.narrow(0, served.members.first * steps_, served.members.count * steps_)
        .unflatten(0, {-1, steps_})
        .narrow(1, served.first_step, served.steps)
        .transpose(0, 1);
  };
  const auto put_back = c10::make_scope_exit([&, chosen = current_] {
    current_ = chosen;
    returned_.reset();
  });
  for (size_t i = 0; i < before_.size(); ++i) {
    const PlainOperators plainly;
    const auto rows = rows_in(before_[i]).flatten(0, 1);
    current_[i] = served.level > 0 ? at::functorch::addBatchDim(rows, 0, served.level) : rows[0];
  }
  const auto& returned = returned_.emplace();
  auto loss = run();
  const PlainOperators plainly;
  for (size_t i = 0; i < after_.size(); ++i) {
    const auto& [values, members] = returned[i];
    rows_in(after_[i]).copy_(members ? values.movedim(*members, 0).unflatten(0, {served.steps, -1})
                                     : values);
  }
  return loss;
}

at::Tensor PerturbedLoss::operator()(at::TensorList stand_ins) const {
  return run([&](Interposer& interposer) {
    for (size_t i = 0; i < stand_ins.size(); ++i) {
      interposer.probe(tensors[i], [&stand_in = stand_ins[i]] { return stand_in; });
    }
  });
}

at::Tensor PerturbedLoss::run(const std::function<void(Interposer&)>& prepare,
                              const std::optional<Served>& served) const {
  const auto run_once = [&] {
    return runner.run(closure, [&](Interposer& interposer) {
      if (tap != nullptr) {
        interposer.taps.push_back(tap);
      }
      if (prepare) {
        prepare(interposer);
      }
    });
  };
  const auto loss = states != nullptr && served ? states->serve(*served, run_once) : run_once();
  TORCH_CHECK_VALUE(!shape.empty() || loss.numel() == 1,
                    "fwdgrad::Estimator: the loss must be a scalar, but has shape ", loss.sizes(),
                    ". Take its mean or its sum, or set problem_dims for independent problems.");
  TORCH_CHECK_VALUE(shape.empty() || loss.sizes() == shape,
                    "fwdgrad::Estimator: there must be a loss for each problem, of shape ",
                    at::IntArrayRef(shape), ", but it has shape ", loss.sizes(), ".");
  return loss.reshape(shape);
}

}  // namespace fwdgrad::detail
