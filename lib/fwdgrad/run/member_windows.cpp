#include "fwdgrad/run/member_windows.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include <algorithm>
#include <optional>

#include "fwdgrad/run/fast_pass.h"
#include "fwdgrad/run/swapped_values.h"
#include "fwdgrad/run/transforms.h"
#include "fwdgrad/runtime/copies.h"
#include "fwdgrad/runtime/interruption.h"

namespace fwdgrad::detail {
namespace {

using Outcome = MemberWindows::Outcome;

/// Runs the window from `state`, and returns the plain tensors behind the next state and the loss.
std::vector<Unwrapped> run_window(const MemberWindows& windows, const UnrollState& state,
                                  const std::function<void(Interposer&)>& prepare) {
  std::vector<Unwrapped> results;
  const auto closure = [&] {
    results.clear();
    const UnrollResult result = windows.unroll(copies_of(state));
    check_state("the window", result.state, windows.states, /*dims=*/1);
    TORCH_CHECK_VALUE(result.loss.defined() && result.loss.numel() == 1,
                      "fwdgrad::PersistentES: the window's loss must be a scalar. Take its mean or "
                      "its sum.");
    // These are copies because the state may be a tensor whose changes the runner undoes.
    for (const auto& tensor : copies_of(result.state)) {
      results.emplace_back(tensor);
    }
    return result.loss;
  };
  const auto loss = Probed{.runner = windows.runner, .closure = closure}.with(prepare);
  results.emplace_back(loss);
  return results;
}

/// Copies what `run_window` returned for `count` members into their places in `outcome`.
void store(const std::vector<Unwrapped>& results, int64_t first, int64_t count, Outcome& outcome) {
  for (size_t i = 0; i < results.size(); ++i) {
    const auto& [value, members] = results[i];
    const at::Tensor& all = i < outcome.states.size() ? outcome.states[i] : outcome.losses;
    all.narrow(0, first, count).copy_(members ? value.movedim(*members, 0) : value);
  }
}

/// Runs `count` members in one pass. Returns whether any operator read a parameter.
bool run_batch(const MemberWindows& windows, int64_t first, int64_t count, Outcome& outcome) {
  bool read = false;
  const auto results = [&] {
    const Transforms transforms(count);
    const auto batched = [&](at::TensorList stacked) {
      const PlainOperators plainly;
      std::vector<at::Tensor> tensors;
      for (const auto& all : stacked) {
        tensors.push_back(
            at::functorch::addBatchDim(all.narrow(0, first, count), 0, transforms.level()));
      }
      return tensors;
    };
    const auto stand_ins = batched(windows.weights);
    CleanProducts clean;
    std::optional<FastPass> pass;
    return run_window(windows, batched(windows.states), [&](Interposer& interposer) {
      pass.emplace(interposer, Stacking{.members = count, .level = transforms.level()}, clean,
                   FastPass::OffsetNoise{.parameters = windows.parameters});
      for (size_t place = 0; place < stand_ins.size(); ++place) {
        interposer.probe(windows.parameters[place], [&, place] {
          read = true;
          return stand_ins[place];
        });
      }
    });
  }();
  store(results, first, count, outcome);
  return read;
}

void run_one_by_one(const MemberWindows& windows, Outcome& outcome) {
  const SwappedValues swapped(windows.parameters);
  for (int64_t member = 0; member < outcome.losses.size(0); ++member) {
    allow_interruption();
    for (size_t i = 0; i < windows.weights.size(); ++i) {
      swapped.set(i, windows.weights[i][member].clone());
    }
    const auto state = state_of_member(windows.states, member);
    store(run_window(windows, state, [](Interposer& /*interposer*/) {}), member, 1, outcome);
  }
}

/// Whether the two members of every pair ended alike.
bool pairs_agree(const Outcome& outcome) {
  const auto agree = [](const at::Tensor& all) {
    const auto pairs = all.unflatten(0, {-1, 2});
    return pairs.select(1, 0).equal(pairs.select(1, 1));
  };
  return agree(outcome.losses) && std::ranges::all_of(outcome.states, agree);
}

}  // namespace

UnrollState state_of_member(UnrollState stacked, int64_t member) {
  for (auto& tensor : stacked) {
    tensor = tensor[member];
  }
  return stacked;
}

void check_state(const char* source, const UnrollState& state, const UnrollState& stacked,
                 int64_t dims) {
  TORCH_CHECK_VALUE(state.size() == stacked.size(), "fwdgrad::PersistentES: the state has ",
                    stacked.size(), " tensors, but ", source, " gave ", state.size(), ".");
  for (size_t i = 0; i < state.size(); ++i) {
    const auto shape = stacked[i].sizes().slice(dims);
    const at::Tensor& given = state[i];
    TORCH_CHECK_VALUE(
        given.defined() && given.sizes() == shape &&
            given.scalar_type() == stacked[i].scalar_type(),
        "fwdgrad::PersistentES: tensor ", i, " of the state must stay ", stacked[i].scalar_type(),
        " of shape ", shape, ", but ", source, " gave ",
        given.defined() ? c10::str(given.scalar_type(), " of shape ", given.sizes()) : "none", ".");
  }
}

Outcome MemberWindows::run(int64_t chunk) const {
  const int64_t count = weights.front().size(0);
  Outcome outcome{.states = {},
                  .losses = at::empty({count}, weights.front().options().dtype(at::kDouble))};
  for (const auto& all : states) {
    outcome.states.push_back(at::empty_like(all));
  }

  bool read = true;
  try {
    for (int64_t first = 0; chunk > 0 && first < count; first += chunk) {
      allow_interruption();
      read = run_batch(*this, first, std::min(chunk, count - first), outcome);
      // The states differ between members, so the loss can do so even if no weight reached it.
      TORCH_CHECK(read, "no LibTorch operator reads a parameter");
    }
    outcome.loop_reason = chunk > 0 ? "" : "the option `batched` is off";
  } catch (const std::exception&) {
    outcome.loop_reason = "batching failed: " + batching_failure();
  }

  if (!outcome.loop_reason.empty()) {
    // If the fault is the function's own, the loop meets it again and lets it through.
    run_one_by_one(*this, outcome);
    TORCH_CHECK_VALUE(read || !pairs_agree(outcome),
                      "fwdgrad::PersistentES: the window depends on no parameter. Compute all that "
                      "depends on them inside the function.");
  }
  return outcome;
}

}  // namespace fwdgrad::detail
