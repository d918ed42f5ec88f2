#include "fwdgrad/estimator/lean_instrument.h"

#include <ATen/ops/add.h>
#include <ATen/ops/stack.h>

#include "fwdgrad/noise/noise_tensor.h"

namespace fwdgrad::detail {
namespace {

/// Values of noise made at a time: whole groups of any kind, and few enough to stay in cache.
constexpr int64_t kLeanBlockValues = 128 * values_per_group(Noise::kSign);
/// Perturbed tensors are kept for one pass up to this many bytes, as a recurrent cell reads them
/// again and again.
constexpr int64_t kLeanKeptBytes = int64_t{4} << 20;

}  // namespace

Measurement LeanInstrument::measure_members(Members members, bool /*with_sums*/) {
  const Probed loss{.runner = runner(), .closure = std::cref(*task().loss)};
  std::vector<at::Tensor> values;
  for (const double step : probe().steps) {
    for (int64_t member = members.first; member < members.first + members.count; ++member) {
      values.push_back(member_loss(loss, member, step));
    }
  }
  const auto losses = at::stack(values).view({std::ssize(probe().steps), -1});
  const auto centre = probe().centred ? loss() : losses.mean();
  report().loop_reason = "LeanES holds one member at a time";
  return {
      .loss = centre, .slopes = differences(losses, centre, probe()), .sums = {}, .losses = losses};
}

void LeanInstrument::descend(size_t parameter, const at::Tensor& coefficients, double rate,
                             double weight_decay) const {
  const auto& weights = task().parameters[parameter];
  const auto flat = weights.contiguous().view(-1);
  const auto dtype = c10::promoteTypes(weights.scalar_type(), at::kFloat);
  for (int64_t first = 0; first < flat.numel(); first += kLeanBlockValues) {
    const auto block = flat.slice(0, first, first + kLeanBlockValues);
    const auto sum = block.new_zeros(block.sizes(), dtype);
    for (int64_t member = 0; member < coefficients.size(0); ++member) {
      sum.addcmul_(noise(parameter, member, first, block.numel()).to(dtype), coefficients[member]);
    }
    const auto gradient = sum.to(block.scalar_type());
    block.sub_(weight_decay == 0 ? gradient : gradient.add_(block, weight_decay), rate);
  }
  if (!weights.is_contiguous()) {
    weights.copy_(flat.view_as(weights));
  }
}

at::Tensor LeanInstrument::member_loss(const Probed& loss, int64_t member, double step) {
  const auto& parameters = task().parameters;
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
  auto value = loss.with([&](Interposer& interposer) {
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

at::Tensor LeanInstrument::perturbed(const at::Tensor& result, size_t parameter, int64_t member,
                                     double step) const {
  const auto& weights = task().parameters[parameter];
  const auto flat = weights.contiguous().view(-1);
  for (int64_t first = 0; first < flat.numel(); first += kLeanBlockValues) {
    auto block = result.slice(0, first, first + kLeanBlockValues);
    at::add_out(block, flat.narrow(0, first, block.numel()),
                noise(parameter, member, first, block.numel()), step);
  }
  return result.view_as(weights);
}

at::Tensor LeanInstrument::room_for(const at::Tensor& weights) {
  const auto bytes = static_cast<int64_t>(weights.nbytes());
  if (!scratch_.defined() || scratch_.numel() < bytes || scratch_.storage().use_count() > 1) {
    scratch_.reset();
    scratch_ = weights.new_empty({bytes}, at::kByte);
  }
  return scratch_.narrow(0, 0, bytes).view(weights.scalar_type());
}

at::Tensor LeanInstrument::noise(size_t parameter, int64_t member, int64_t first,
                                 int64_t size) const {
  Stream stream = task().sampler.stream(member, parameter);
  stream.first_group = first / values_per_group(stream.noise);
  return noise_tensor(stream, 1, size, layout().device)[0].to(layout().entries[parameter].dtype);
}

}  // namespace fwdgrad::detail
