#include "fwdgrad/run/stand_ins.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/GradMode.h>

#include "fwdgrad/operators/dual_level.h"
#include "fwdgrad/operators/invocation.h"
#include "fwdgrad/run/fast_pass.h"
#include "fwdgrad/run/transforms.h"
#include "fwdgrad/runtime/own_arithmetic.h"

namespace fwdgrad::detail {
namespace {

/// A lean pass keeps its stand-ins up to this many bytes, as a recurrent cell reads them again and
/// again.
constexpr int64_t kLeanKeptBytes = int64_t{4} << 20;

}  // namespace

Evaluator::Tangents StandInEvaluator::tangents(const Chunk& chunk) {
  const auto [centre, slopes] = [&] {
    const Transforms transforms(request.lean ? 0 : chunk.members.count);
    const DualLevel level;
    const auto [value, tangent] = level.unpack(run(
        {.members = chunk.members.count, .dual = true, .level = transforms.level()}, chunk, {}));
    return std::pair(Unwrapped(value), Unwrapped(tangent));
  }();
  TORCH_CHECK(request.lean || (!centre.members && slopes.members),
              "the loss's tangent is the same for all members");
  return {.loss = centre.value, .slopes = slopes.by_member()};
}

at::Tensor StandInEvaluator::losses(const Chunk& chunk, const std::vector<double>& steps) {
  const int64_t together = joins_steps_ ? std::ssize(steps) : 1;
  const int64_t count = chunk.members.count * together;
  std::vector<at::Tensor> rows;
  for (int64_t first = 0; first < std::ssize(steps); first += together) {
    const auto found = [&] {
      const Transforms transforms(request.lean ? 0 : count);
      return Unwrapped(run({.members = count, .level = transforms.level()}, chunk,
                           at::ArrayRef(steps).slice(first, together), first));
    }();
    found_no_dependence_ = !read_a_tensor_ || !(request.lean || found.members);
    TORCH_CHECK(!found_no_dependence_, "no LibTorch operator leads from a parameter to the loss");
    rows.push_back(found.by_member());
  }
  return at::cat(rows).unflatten(0, {std::ssize(steps), -1});
}

at::Tensor StandInEvaluator::run(const Stacking& stacking, const Chunk& chunk,
                                 at::ArrayRef<double> steps, int64_t first_step) {
  const OffsetNoise noise{.parameters = loss.tensors,
                          .chunk = &chunk,
                          .dense_reasons = &dense_reasons_,
                          .scale = steps.empty() ? 1 : steps.front(),
                          .rounding = request.rounding};
  std::optional<FastPass> pass;
  std::vector<at::Tensor> kept(loss.tensors.size());
  int64_t room = kLeanKeptBytes;
  const auto stand_in_for = [&](size_t place) {
    if (kept[place].defined()) {
      return kept[place];
    }
    if (noise.has_offsets(place)) {
      TORCH_CHECK(request.lean || stacking.is_current(),
                  "the loss reads a layer's weight inside a transform of its own");
      dense_reasons_[place] = read_through(pass->reader());
      // Factors can still be multiplied out, but the reduced draw has no dense noise to give.
      TORCH_CHECK(request.directions->factor_layout() != nullptr, dense_reasons_[place]);
    }
    const auto bytes = static_cast<int64_t>(loss.tensors[place].nbytes());
    const bool keeps =
        !request.lean || (bytes <= room && loss.tensors[place].is_non_overlapping_and_dense());
    auto made = stand_in(stacking, chunk, place, steps, keeps);
    if (keeps) {
      kept[place] = made;
      room -= bytes;
    }
    return made;
  };
  // A batched stand-in cannot be made inside a transform of the closure's own.
  for (size_t place = 0; !request.lean && place < kept.size(); ++place) {
    if (!noise.has_offsets(place)) {
      stand_in_for(place);
    }
  }
  const auto prepare = [&](Interposer& interposer) {
    pass.emplace(interposer, stacking, noise, &clean_);
    // A single member does best to form a recurrent layer's weights, and keep the fused kernel. A
    // tap must meet the operators that its trace met.
    interposer.opens_fused_operators = !request.lean && loss.tap == nullptr;
    for (size_t place = 0; place < kept.size(); ++place) {
      interposer.probe(loss.tensors[place], [&, place] {
        read_a_tensor_ = true;
        return stand_in_for(place);
      });
    }
  };
  auto result = loss.run(prepare, Served{.members = chunk.members,
                                         .first_step = first_step,
                                         .steps = std::ssize(steps),
                                         .level = stacking.level});
  read_a_tensor_ |= pass && pass->added_offsets();
  return result;
}

at::Tensor StandInEvaluator::stand_in(const Stacking& stacking, const Chunk& chunk, size_t place,
                                      at::ArrayRef<double> steps, bool is_kept) {
  const OwnArithmetic own_arithmetic;  // The closure may have turned gradients or autocast on.
  std::optional<PlainOperators> plainly(std::in_place);
  if (request.lean && !stacking.dual) {
    return moved_in_blocks(chunk, place, steps.front(), is_kept);
  }
  const at::Tensor& tensor = loss.tensors[place];
  if (stacking.dual) {
    const auto noise = chunk.parts[place]->formed();
    const auto primal = fills_its_memory(tensor) ? tensor : tensor.clone();
    plainly.reset();
    const c10::AutoFwGradMode tangents(true);
    return at::_make_dual(
        primal, request.lean ? noise[0] : at::functorch::addBatchDim(noise, 0, stacking.level),
        kOnlyDualLevel);
  }
  std::vector<at::Tensor> moved;
  for (const double step : steps) {
    moved.push_back(request.moved(tensor, chunk, place, step));
  }
  return at::functorch::addBatchDim(moved.size() == 1 ? moved.front() : at::cat(moved), 0,
                                    stacking.level);
}

at::Tensor StandInEvaluator::moved_in_blocks(const Chunk& chunk, size_t place, double step,
                                             bool is_kept) {
  const at::Tensor& tensor = loss.tensors[place];
  const auto bytes = static_cast<int64_t>(tensor.nbytes());
  // The loss may rely on the tensor's strides, as view does.
  const bool takes_scratch = !is_kept && tensor.is_contiguous();
  if (takes_scratch &&
      (!scratch_.defined() || scratch_.numel() < bytes || scratch_.storage().use_count() > 1)) {
    scratch_.reset();
    scratch_ = tensor.new_empty({bytes}, at::kByte);
  }
  auto result = takes_scratch
                    ? scratch_.narrow(0, 0, bytes).view(tensor.scalar_type()).view_as(tensor)
                    : at::empty_like(tensor);
  const LazyTensor noise = chunk.parts[place]->sum({});
  for (int64_t first = 0; first < noise.rows(); first += noise.block_rows()) {
    add_to_rows(result, tensor, first, noise.block(first), step,
                request.dither(place, chunk.members.first));
  }
  return result;
}

}  // namespace fwdgrad::detail
