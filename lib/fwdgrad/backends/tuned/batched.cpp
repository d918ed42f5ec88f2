#include "fwdgrad/backends/tuned/batched.h"

#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/ops/_make_dual.h>
#include <ATen/ops/cat.h>

#include <utility>

#include "fwdgrad/backends/torch/dual_level.h"
#include "fwdgrad/backends/torch/invocation.h"
#include "fwdgrad/backends/tuned/transforms.h"
#include "fwdgrad/backends/tuned/tuned_pass.h"
#include "fwdgrad/core/own_arithmetic.h"
#include "fwdgrad/core/rounding.h"

namespace fwdgrad::detail {

Evaluator::Tangents BatchedEvaluator::tangents(at::TensorList members) {
  const auto [loss, slopes] = [&] {
    const int64_t count = members.front().size(0);
    const Transforms transforms(count);
    const DualLevel level;
    const auto [value, tangent] = level.unpack(
        run({.members = count, .dual = true, .level = transforms.level()}, members, {}));
    return std::pair(Unwrapped(value), Unwrapped(tangent));
  }();
  TORCH_CHECK(!loss.members && slopes.members, "the loss's tangent is the same for all members");
  return {.loss = loss.value, .slopes = slopes.value.movedim(slopes.members.value_or(0), 0)};
}

at::Tensor BatchedEvaluator::losses(at::TensorList members, const std::vector<double>& steps) {
  const size_t together = setting_.joins_steps ? steps.size() : 1;
  const int64_t count = members.front().size(0) * static_cast<int64_t>(together);
  std::vector<at::Tensor> rows;
  for (size_t first = 0; first < steps.size(); first += together) {
    const auto loss = [&] {
      const Transforms transforms(count);
      return Unwrapped(run({.members = count, .level = transforms.level()}, members,
                           at::ArrayRef(steps).slice(first, together)));
    }();
    found_no_dependence_ = !loss.members;
    TORCH_CHECK(loss.members, "no LibTorch operator leads from a parameter to the loss");
    rows.push_back(loss.value.movedim(loss.members.value_or(0), 0));
  }
  return at::cat(rows).unflatten(0, {std::ssize(steps), -1});
}

at::Tensor BatchedEvaluator::run(const Stacking& stacking, at::TensorList members,
                                 at::ArrayRef<double> steps) {
  Offsets* offsets = setting_.offsets;
  std::optional<TunedPass> pass;
  std::vector<at::Tensor> stand_ins(members.size());
  const auto make_stand_in = [&](size_t place) {
    TORCH_CHECK(stacking.is_current() || offsets == nullptr || !offsets->covers(place),
                "the loss reads a layer's weight inside a transform of its own");
    const auto noise = [&] {
      const PlainOperators plainly;
      const OwnArithmetic own_arithmetic;
      return offsets != nullptr ? offsets->form(place, members[place], pass ? pass->reader() : "")
                                : members[place];
    }();
    stand_ins[place] = stand_in(stacking, place, noise, steps);
  };
  for (size_t place = 0; place < members.size(); ++place) {
    if (offsets == nullptr || !offsets->covers(place)) {
      make_stand_in(place);
    }
  }
  return loss_.with([&](Interposer& interposer) {
    pass.emplace(interposer, stacking, clean_,
                 TunedPass::OffsetNoise{.offsets = offsets,
                                        .parameters = parameters_,
                                        .drawn = [&](size_t place) { return members[place]; },
                                        .scale = steps.empty() ? 1 : steps.front()});
    for (size_t place = 0; place < members.size(); ++place) {
      interposer.probe(parameters_[place], [&, place] {
        if (!stand_ins[place].defined()) {
          make_stand_in(place);
        }
        return stand_ins[place];
      });
    }
  });
}

at::Tensor BatchedEvaluator::stand_in(const Stacking& stacking, size_t place,
                                      const at::Tensor& noise, at::ArrayRef<double> steps) const {
  const at::NoGradGuard no_graph;
  const at::Tensor& parameter = parameters_[place];
  if (stacking.dual) {
    const auto primal = [&] {
      const PlainOperators plainly;
      return fills_its_memory(parameter) ? parameter : parameter.clone();
    }();
    const c10::AutoFwGradMode tangents(true);
    return at::_make_dual(primal, at::functorch::addBatchDim(noise, 0, stacking.level),
                          kOnlyDualLevel);
  }
  const PlainOperators plainly;
  const Dither dither{.key = setting_.rounding.fold(place), .first_member = chunk_start};
  std::vector<at::Tensor> weights;
  for (const double step : steps) {
    weights.push_back(add_without_bias(parameter, noise, step, dither));
  }
  return at::functorch::addBatchDim(weights.size() == 1 ? weights.front() : at::cat(weights), 0,
                                    stacking.level);
}

}  // namespace fwdgrad::detail
