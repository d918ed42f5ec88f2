// Packing and padding only move rows about, so LibTorch is asked to move the rows' numbers, and the
// rows are then selected by those.
#include "fwdgrad/operators/packed_sequences.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>

#include "fwdgrad/operators/unwrapped.h"

namespace fwdgrad::detail {
namespace {

/// Each of these operators takes the lengths or the batch sizes as its second argument.
Invocation with_plain_sizes(const Invocation& call) {
  const Unwrapped sizes(call.tensor(1));
  TORCH_CHECK(!sizes.members, "the lengths of packed sequences differ between the members");
  return call.with(1, sizes.value);
}

/// Runs `call` outside functorch on the numbers from `first` up, laid out in `shape`.
torch::jit::Stack move_numbers(const Invocation& call, at::IntArrayRef shape, int64_t first) {
  const c10::impl::ExcludeDispatchKeyGuard plainly(kTransformKeys);
  const auto numbers = at::arange(first, first + c10::multiply_integers(shape),
                                  at::device(call.tensor(0).device()).dtype(at::kLong));
  return with_plain_sizes(call).with(0, numbers.view(shape)).results();
}

}  // namespace

torch::jit::Stack pack_sequences(const Invocation& call) {
  const auto& padded = call.tensor(0);
  auto results = move_numbers(call, {padded.size(0), padded.size(1)}, 0);
  results[0] = padded.flatten(0, 1).index_select(0, results[0].toTensor());
  return results;
}

torch::jit::Stack pad_sequences(const Invocation& call) {
  constexpr size_t kPaddingValue = 3;
  const auto& data = call.tensor(0);
  // Row 0 is the padding, and the data follow it.
  auto results = move_numbers(call.with(kPaddingValue, 0), {data.size(0)}, 1);
  auto shape = data.sizes().vec();
  shape[0] = 1;
  const auto padding = at::full(shape, call.arguments[kPaddingValue].toScalar(), data.options());
  const auto rows = results[0].toTensor();
  results[0] = at::cat({padding, data}).index_select(0, rows.flatten()).unflatten(0, rows.sizes());
  return results;
}

torch::jit::Stack recur_over_packed(const Invocation& call) {
  auto stack = with_plain_sizes(call).arguments;
  // Going through the dispatcher would wrap the batch sizes again.
  call.op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, stack);
  return stack;
}

}  // namespace fwdgrad::detail
