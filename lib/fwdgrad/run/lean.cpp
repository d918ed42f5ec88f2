#include "fwdgrad/run/lean.h"

#include <ATen/ops/add.h>
#include <ATen/ops/empty_like.h>

#include <algorithm>

#include "fwdgrad/noise/block_noise.h"
#include "fwdgrad/run/lone_pass.h"
#include "fwdgrad/run/low_rank_offsets.h"
#include "fwdgrad/runtime/own_arithmetic.h"
#include "fwdgrad/runtime/rounding.h"

namespace fwdgrad::detail {
namespace {

/// Perturbed tensors are kept for one pass up to this many bytes, as a recurrent cell reads them
/// again and again.
constexpr int64_t kLeanKeptBytes = int64_t{4} << 20;
/// An update holds the low-rank factors of this many members at a time.
constexpr int64_t kLeanFactorMembers = 32;

class LeanMeasurer final : public Measurer {
 public:
  LeanMeasurer(Request request, Probed loss)
      : Measurer(std::move(request)),
        loss_(std::move(loss)),
        stand_ins_(loss_.tensors, this->request()) {
    if (Sampler::of(*this->request().directions)->factors > 0) {
      const std::string obstacle = unfit_for_offsets(loss_.runner.model());
      std::vector<std::string> reasons;
      for (const auto& parameter : loss_.tensors) {
        reasons.push_back(obstacle.empty() ? unfit_for_offsets(parameter) : obstacle);
      }
      offsets_.emplace(loss_.tensors, std::move(reasons));
    }
  }

  Measurement measure(Members members, bool /*with_sums*/) override {
    Measurement result = measure_one_by_one(
        members, [&] { return centre(); },
        [&](int64_t member, double step) { return member_loss(member, step); });
    result.loop_reason = "LeanES holds one member at a time";
    result.dense_reasons =
        offsets_ ? offsets_->dense_reasons()
                 : std::vector<std::string>(loss_.tensors.size(), "LeanES was given no `rank`");
    return result;
  }

 private:
  /// It takes the members' kernels, so that both losses of a difference round alike.
  at::Tensor centre() {
    LonePass pass;
    return loss_.with(
        [&](Interposer& interposer) { pass.serve(interposer, {.parameters = loss_.tensors}); });
  }

  at::Tensor member_loss(int64_t member, double step) {
    const auto& parameters = loss_.tensors;
    bool read = false;
    const auto factors = [&](size_t i) {
      read = true;
      return BlockNoise::factors(*request().directions, i, {.first = member});
    };
    stand_ins_.start(member);
    LonePass pass;
    auto value = loss_.with([&](Interposer& interposer) {
      pass.serve(interposer, {.offsets = offsets_ ? &*offsets_ : nullptr,
                              .parameters = parameters,
                              .drawn = factors,
                              .scale = step});
      for (size_t i = 0; i < parameters.size(); ++i) {
        interposer.probe(parameters[i], [&, i] {
          read = true;
          if (offsets_) {
            offsets_->give_up(i, pass.reader());
          }
          return stand_ins_.moved(i, step);
        });
      }
    });
    TORCH_CHECK_VALUE(read,
                      "fwdgrad::optim::LeanES: the loss depends on no parameter. Compute it inside "
                      "the closure, with LibTorch's operators.");
    return value;
  }

  Probed loss_;
  LeanStandIns stand_ins_;
  /// Set if the noise has a low rank.
  std::optional<LowRankOffsets> offsets_;
};

}  // namespace

void LeanStandIns::start(int64_t member) {
  member_ = member;
  kept_.assign(tensors_.size(), {});
  kept_bytes_ = 0;
}

at::Tensor LeanStandIns::moved(size_t place, double step) {
  if (kept_[place].defined()) {
    return kept_[place];
  }
  const at::Tensor& weights = tensors_[place];
  const auto bytes = static_cast<int64_t>(weights.nbytes());
  if (kept_bytes_ + bytes > kLeanKeptBytes) {
    return write(room_for(weights), place, step);
  }
  kept_bytes_ += bytes;
  return kept_[place] = write(weights.new_empty({weights.numel()}), place, step);
}

at::Tensor LeanStandIns::write(const at::Tensor& result, size_t place, double step) const {
  const OwnArithmetic own_arithmetic;  // The closure may have turned gradients or autocast on.
  const auto& weights = tensors_[place];
  const auto flat = weights.contiguous().view(-1);
  const BlockNoise blocks(*request_.directions, place, {.first = member_});
  for (int64_t first = 0; first < flat.numel(); first += blocks.block_values()) {
    auto block = result.slice(0, first, first + blocks.block_values());
    const auto values = flat.narrow(0, first, block.numel());
    const auto noise = blocks(first, block);
    if (has_16_bits(weights)) {
      const Dither dither{
          .key = request_.rounding.fold(place), .first_member = member_, .first_value = first};
      block.copy_(add_without_bias(values, noise.unsqueeze(0), step, dither)[0]);
    } else {
      at::add_out(block, values, noise, step);
    }
  }
  // The loss may rely on the parameter's strides, as view does.
  return weights.is_contiguous() ? result.view_as(weights)
                                 : at::empty_like(weights).copy_(result.view_as(weights));
}

at::Tensor LeanStandIns::room_for(const at::Tensor& weights) {
  const auto bytes = static_cast<int64_t>(weights.nbytes());
  if (!scratch_.defined() || scratch_.numel() < bytes || scratch_.storage().use_count() > 1) {
    scratch_.reset();
    scratch_ = weights.new_empty({bytes}, at::kByte);
  }
  return scratch_.narrow(0, 0, bytes).view(weights.scalar_type());
}

std::unique_ptr<Measurer> lean_measurer(Request request, Probed loss) {
  return std::make_unique<LeanMeasurer>(std::move(request), std::move(loss));
}

void lean_descend(const at::Tensor& weights, size_t place, const Directions& directions,
                  const at::Tensor& coefficients, LeanUpdate update) {
  const int64_t population = coefficients.size(0);
  const bool in_groups = BlockNoise::has_factors(directions, place) && !update.normalise;
  const int64_t group = in_groups ? kLeanFactorMembers : population;
  for (int64_t first = 0; update.rate != 0 && first < population; first += group) {
    const Members members{.first = first, .count = std::min(group, population - first)};
    const BlockNoise blocks(directions, place, members,
                            coefficients.narrow(0, first, members.count));
    update.dither.first_member = first;
    descend_in_blocks(weights, {.values = blocks.block_values(), .of = std::cref(blocks)}, update);
    update.weight_decay = 0;  // The first group has brought it.
  }
}

}  // namespace fwdgrad::detail
