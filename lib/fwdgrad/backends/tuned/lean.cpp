#include "fwdgrad/backends/tuned/lean.h"

#include <ATen/ops/add.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/stack.h>

#include <algorithm>

#include "fwdgrad/backends/tuned/low_rank_offsets.h"
#include "fwdgrad/backends/tuned/tuned_pass.h"
#include "fwdgrad/core/own_arithmetic.h"
#include "fwdgrad/core/rounding.h"
#include "fwdgrad/noise/block_noise.h"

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
      : Measurer(std::move(request)), loss_(std::move(loss)) {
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
    const Stencil& stencil = request().stencil;
    std::vector<at::Tensor> values;
    for (const double step : stencil.steps) {
      for (int64_t member = members.first; member < members.first + members.count; ++member) {
        values.push_back(member_loss(member, step));
      }
    }
    const auto losses = at::stack(values).view({std::ssize(stencil.steps), -1});
    const auto centre = stencil.centred ? loss_() : losses.mean();
    return {.loss = centre,
            .slopes = differences(losses, centre, stencil),
            .losses = losses,
            .loop_reason = "LeanES holds one member at a time",
            .dense_reasons = offsets_ ? offsets_->dense_reasons()
                                      : std::vector<std::string>(loss_.tensors.size(),
                                                                 "LeanES was given no `rank`")};
  }

 private:
  at::Tensor member_loss(int64_t member, double step) {
    const auto& parameters = loss_.tensors;
    std::vector<at::Tensor> kept(parameters.size());
    int64_t bytes = 0;
    const auto stand_in = [&](size_t i) {
      if (kept[i].defined()) {
        return kept[i];
      }
      const auto size = static_cast<int64_t>(parameters[i].nbytes());
      if (bytes + size > kLeanKeptBytes) {
        return perturbed(room_for(parameters[i]), i, member, step);
      }
      bytes += size;
      return kept[i] = perturbed(parameters[i].new_empty({parameters[i].numel()}), i, member, step);
    };
    bool read = false;
    const auto factors = [&](size_t i) {
      read = true;
      return BlockNoise::factors(*request().directions, i, {.first = member});
    };
    CleanProducts none;
    std::optional<TunedPass> pass;
    auto value = loss_.with([&](Interposer& interposer) {
      if (offsets_) {
        pass.emplace(
            interposer, Stacking{}, none,
            TunedPass::OffsetNoise{
                .offsets = &*offsets_, .parameters = parameters, .drawn = factors, .scale = step});
      }
      for (size_t i = 0; i < parameters.size(); ++i) {
        interposer.probe(parameters[i], [&, i] {
          read = true;
          if (offsets_ && pass) {
            offsets_->give_up(i, pass->reader());
          }
          return stand_in(i);
        });
      }
    });
    TORCH_CHECK_VALUE(read,
                      "fwdgrad::optim::LeanES: the loss depends on no parameter. Compute it inside "
                      "the closure, with LibTorch's operators.");
    return value;
  }

  /// Writes a member's value of one parameter to `result`, which is flat, and returns it in shape.
  [[nodiscard]] at::Tensor perturbed(const at::Tensor& result, size_t parameter, int64_t member,
                                     double step) const {
    const OwnArithmetic own_arithmetic;  // The closure may have turned gradients or autocast on.
    const auto& weights = loss_.tensors[parameter];
    const auto flat = weights.contiguous().view(-1);
    const BlockNoise blocks(*request().directions, parameter, {.first = member});
    for (int64_t first = 0; first < flat.numel(); first += blocks.block_values()) {
      auto block = result.slice(0, first, first + blocks.block_values());
      const auto values = flat.narrow(0, first, block.numel());
      const auto noise = blocks(first, block);
      if (has_16_bits(weights)) {
        const Dither dither{.key = request().rounding.fold(parameter),
                            .first_member = member,
                            .first_value = first};
        block.copy_(add_without_bias(values, noise.unsqueeze(0), step, dither)[0]);
      } else {
        at::add_out(block, values, noise, step);
      }
    }
    // The loss may rely on the parameter's strides, as view does.
    return weights.is_contiguous() ? result.view_as(weights)
                                   : at::empty_like(weights).copy_(result.view_as(weights));
  }

  /// Returns room for the values of `weights`. It is the memory that was last given out, unless the
  /// loss still holds that. Freeing and allocating such large blocks would fragment the heap.
  at::Tensor room_for(const at::Tensor& weights) {
    const auto bytes = static_cast<int64_t>(weights.nbytes());
    if (!scratch_.defined() || scratch_.numel() < bytes || scratch_.storage().use_count() > 1) {
      scratch_.reset();
      scratch_ = weights.new_empty({bytes}, at::kByte);
    }
    return scratch_.narrow(0, 0, bytes).view(weights.scalar_type());
  }

  Probed loss_;
  /// Set if the noise has a low rank.
  std::optional<LowRankOffsets> offsets_;
  at::Tensor scratch_;
};

/// Takes the part of the step that is due to `members`. The first of them bring the weight decay.
void descend_along(const at::Tensor& weights, size_t place, const Request& request,
                   const LeanUpdate& update, Members members) {
  const BlockNoise blocks(*request.directions, place, members,
                          update.coefficients.narrow(0, members.first, members.count));
  const auto flat = weights.view(-1);
  for (int64_t first = 0; first < flat.numel(); first += blocks.block_values()) {
    const auto block = flat.slice(0, first, first + blocks.block_values());
    const auto sum = blocks(first, block);
    if (update.padding_row) {
      const int64_t start = (*update.padding_row * weights.size(1)) - first;
      sum.slice(0, std::max<int64_t>(start, 0), std::max<int64_t>(start + weights.size(1), 0))
          .zero_();
    }
    if (update.weight_decay != 0 && members.first == 0) {
      sum.add_(block, update.weight_decay).mul_(update.measured);
    }
    if (has_16_bits(weights)) {
      const Dither dither{.key = request.rounding.fold(place).fold(Purpose::kRounding),
                          .first_member = members.first,
                          .first_value = first};
      block.copy_(add_without_bias(block, sum.unsqueeze(0), -update.rate, dither)[0]);
    } else {
      block.sub_(sum, update.rate);
    }
  }
}

}  // namespace

std::unique_ptr<Measurer> lean_measurer(Request request, Probed loss) {
  return std::make_unique<LeanMeasurer>(std::move(request), std::move(loss));
}

void lean_descend(const at::Tensor& weights, size_t place, const Request& request,
                  const LeanUpdate& update) {
  const int64_t population = update.coefficients.size(0);
  const int64_t group =
      BlockNoise::has_factors(*request.directions, place) ? kLeanFactorMembers : population;
  const auto values = weights.contiguous();
  for (int64_t first = 0; first < population; first += group) {
    descend_along(values, place, request, update,
                  {.first = first, .count = std::min(group, population - first)});
  }
  if (!weights.is_contiguous()) {
    weights.copy_(values);
  }
}

}  // namespace fwdgrad::detail
