#include "fwdgrad/runtime/rounding.h"

#include <ATen/ops/add.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/atleast_1d.h>

#include <algorithm>
#include <limits>

namespace fwdgrad::detail {
namespace {

constexpr int64_t kDitherMask = 0xFFFF;
/// Random rounding takes about 30 bytes for each value, so `add_to_rows` takes so many at a time.
constexpr int64_t kRoundedValues = int64_t{1} << 19;
/// 2^16 over the golden ratio. Its multiples spread more evenly than random numbers would.
constexpr int64_t kMemberStride = 40503;

/// Returns `stride` times each of `count` integers from `first` on, modulo 2^16.
at::Tensor multiples(int64_t first, int64_t count, int64_t stride, at::Device device) {
  return at::arange(first, first + count, at::dtype(at::kLong).device(device))
      .mul_(stride)
      .bitwise_and_(kDitherMask)
      .to(at::kInt);
}

}  // namespace

double epsilon_of(at::ScalarType dtype) {
  switch (dtype) {
    case at::kDouble:
      return std::numeric_limits<double>::epsilon();
    case at::kHalf:
      return std::numeric_limits<at::Half>::epsilon();
    case at::kBFloat16:
      return std::numeric_limits<at::BFloat16>::epsilon();
    default:
      return std::numeric_limits<float>::epsilon();
  }
}

at::Tensor add_without_bias(const at::Tensor& weights, const at::Tensor& changes, double scale,
                            const Dither& dither) {
  if (!has_16_bits(weights)) {
    return weights.add(changes, scale);
  }
  // Each value needs a uniform 16-bit number. A random offset makes it so, and a random odd stride
  // keeps the numbers of two values nearly independent.
  const auto offset = static_cast<int64_t>(dither.key.value & kDitherMask);
  const auto stride = static_cast<int64_t>((dither.key.value >> 16) & kDitherMask) | 1;
  const auto device = weights.device();
  const auto uniform = multiples(dither.first_member, changes.size(0), kMemberStride, device)
                           .add_(offset)
                           .unsqueeze(1)
                           .add(multiples(dither.first_value, weights.numel(), stride, device))
                           .bitwise_and_(kDitherMask)
                           .view(changes.sizes());

  // Adding it to the bits that the dtype drops carries into the rest with the right probability.
  const int dropped = weights.scalar_type() == at::kBFloat16 ? 16 : 13;
  const auto exact = weights.to(at::kFloat).add(changes.to(at::kFloat), scale);
  const auto bits = exact.view(at::kInt)
                        .add(uniform.bitwise_right_shift_(16 - dropped))
                        .bitwise_and_(-(1 << dropped));
  return exact.where(exact.isnan(), bits.view(at::kFloat)).to(weights.scalar_type());
}

void add_to_rows(const at::Tensor& result, const at::Tensor& weights, int64_t first,
                 const at::Tensor& change, double scale, Dither dither) {
  const auto all = at::atleast_1d(change);
  const int64_t columns = all.numel() / all.size(0);
  const int64_t at_once =
      has_16_bits(weights) ? std::max<int64_t>(kRoundedValues / columns, 1) : all.size(0);
  for (int64_t done = 0; done < all.size(0); done += at_once) {
    const auto part = all.slice(0, done, done + at_once);
    auto target = at::atleast_1d(result).narrow(0, first + done, part.size(0));
    const auto rows = at::atleast_1d(weights).narrow(0, first + done, part.size(0));
    if (has_16_bits(weights)) {
      dither.first_value = (first + done) * columns;
      target.copy_(add_without_bias(rows, part.unsqueeze(0), scale, dither)[0]);
    } else {
      at::add_out(target, rows, part, scale);
    }
  }
}

}  // namespace fwdgrad::detail
