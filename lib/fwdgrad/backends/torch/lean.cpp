#include "fwdgrad/backends/torch/lean.h"

#include <ATen/ops/add.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/stack.h>

#include <algorithm>

#include "fwdgrad/core/rounding.h"
#include "fwdgrad/noise/noise_tensor.h"
#include "fwdgrad/noise/sampler.h"

namespace fwdgrad::detail {
namespace {

/// Values of noise made at a time: whole groups of any kind, and few enough to stay in cache.
constexpr int64_t kLeanBlockValues = 128 * values_per_group(NoiseKind::kSign);
/// Perturbed tensors are kept for one pass up to this many bytes, as a recurrent cell reads them
/// again and again.
constexpr int64_t kLeanKeptBytes = int64_t{4} << 20;

/// Returns one member's noise for `block`, which starts at value number `first` of a parameter.
at::Tensor noise_block(const Directions& directions, size_t parameter, int64_t member,
                       int64_t first, const at::Tensor& block) {
  Stream stream = Sampler::of(directions)->stream(member, parameter);
  stream.first_group = first / values_per_group(stream.noise);
  return noise_tensor(stream, 1, block.numel(), block.device())[0].to(block.scalar_type());
}

class LeanMeasurer final : public Measurer {
 public:
  LeanMeasurer(Request request, Probed loss)
      : Measurer(std::move(request)), loss_(std::move(loss)) {}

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
            .loop_reason = "LeanES holds one member at a time"};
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
    auto value = loss_.with([&](Interposer& interposer) {
      for (size_t i = 0; i < parameters.size(); ++i) {
        interposer.probe(parameters[i], [&, i] {
          read = true;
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
    const at::NoGradGuard no_graph;  // The closure may have turned gradients on.
    const auto& weights = loss_.tensors[parameter];
    const auto flat = weights.contiguous().view(-1);
    for (int64_t first = 0; first < flat.numel(); first += kLeanBlockValues) {
      auto block = result.slice(0, first, first + kLeanBlockValues);
      const auto values = flat.narrow(0, first, block.numel());
      const auto noise = noise_block(*request().directions, parameter, member, first, block);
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
  at::Tensor scratch_;
};

}  // namespace

std::unique_ptr<Measurer> lean_measurer(Request request, Probed loss) {
  return std::make_unique<LeanMeasurer>(std::move(request), std::move(loss));
}

void lean_descend(const at::Tensor& weights, size_t place, const Request& request,
                  const LeanUpdate& update) {
  const at::Tensor& coefficients = update.coefficients;
  const auto flat = weights.contiguous().view(-1);
  const auto dtype = c10::promoteTypes(weights.scalar_type(), at::kFloat);
  for (int64_t first = 0; first < flat.numel(); first += kLeanBlockValues) {
    const auto block = flat.slice(0, first, first + kLeanBlockValues);
    const auto sum = block.new_zeros(block.sizes(), dtype);
    for (int64_t member = 0; member < coefficients.size(0); ++member) {
      sum.addcmul_(noise_block(*request.directions, place, member, first, block).to(dtype),
                   coefficients[member]);
    }
    if (update.padding_row) {
      const int64_t start = (*update.padding_row * weights.size(1)) - first;
      sum.slice(0, std::max<int64_t>(start, 0), std::max<int64_t>(start + weights.size(1), 0))
          .zero_();
    }
    if (update.weight_decay != 0) {
      sum.add_(block, update.weight_decay).mul_(update.measured);
    }
    if (has_16_bits(weights)) {
      const Dither dither{.key = request.rounding.fold(place).fold(Purpose::kRounding),
                          .first_value = first};
      block.copy_(add_without_bias(block, sum.unsqueeze(0), -update.rate, dither)[0]);
    } else {
      block.sub_(sum, update.rate);
    }
  }
  if (!weights.is_contiguous()) {
    weights.copy_(flat.view_as(weights));
  }
}

}  // namespace fwdgrad::detail
