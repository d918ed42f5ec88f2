#include "fwdgrad/run/lean_update.h"

#include <algorithm>

#include "fwdgrad/runtime/normalise.h"

namespace fwdgrad::detail {
namespace {

/// Random rounding takes about 30 bytes for each value, so it goes through a block in parts.
constexpr int64_t kRoundedValues = int64_t{1} << 19;

/// Subtracts the rate times `change` from `block`, which starts at value number `first`.
void move_block(const at::Tensor& block, int64_t first, const at::Tensor& change,
                const LeanUpdate& update) {
  if (!has_16_bits(block)) {
    block.sub_(change, update.rate);
    return;
  }
  Dither dither = update.dither;
  for (int64_t done = 0; done < block.numel(); done += kRoundedValues) {
    const auto part = block.slice(0, done, done + kRoundedValues);
    dither.first_value = first + done;
    part.copy_(add_without_bias(part, change.narrow(0, done, part.numel()).unsqueeze(0),
                                -update.rate, dither)[0]);
  }
}

}  // namespace

void descend_in_blocks(const at::Tensor& weights, const BlockGradient& gradient,
                       const LeanUpdate& update) {
  const auto flat = weights.contiguous().view(-1);
  const auto block_at = [&](int64_t first) {
    return flat.slice(0, first, first + gradient.values);
  };
  const auto gradient_at = [&](int64_t first) {
    auto values = gradient.of(first, block_at(first));
    if (update.padding_row) {
      const int64_t start = (*update.padding_row * weights.size(1)) - first;
      values.slice(0, std::max<int64_t>(start, 0), std::max<int64_t>(start + weights.size(1), 0))
          .zero_();
    }
    return values;
  };

  auto change = gradient_at(0);
  at::Tensor factor;
  if (update.normalise) {
    const auto squares = squares_of(change);
    for (int64_t first = gradient.values; first < flat.numel(); first += gradient.values) {
      squares.add_(squares_of(gradient_at(first)));
    }
    factor = inverse_root_mean(squares, flat.numel());
  }
  for (int64_t first = 0; first < flat.numel(); first += gradient.values) {
    if (first > 0) {
      change = gradient_at(first);
    }
    if (factor.defined()) {
      change.mul_(factor);
    }
    if (update.weight_decay != 0) {
      change.add_(block_at(first), update.weight_decay).mul_(update.measured);
    }
    move_block(block_at(first), first, change, update);
    change.reset();
  }
  if (!weights.is_contiguous()) {
    weights.copy_(flat.view(weights.sizes()));
  }
}

}  // namespace fwdgrad::detail
