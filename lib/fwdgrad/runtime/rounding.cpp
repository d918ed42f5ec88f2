#include "fwdgrad/runtime/rounding.h"

#include <ATen/native/CPUFallback.h>
#include <ATen/ops/add.h>
#include <ATen/ops/atleast_1d.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <limits>

#include "fwdgrad/kernels/rounding.h"
#include "fwdgrad/runtime/parallel.h"

#ifdef FWDGRAD_HAS_CUDA
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#endif

namespace fwdgrad::detail {
namespace {

/// Threads share a long row in pieces of this size. Fewer values are rounded sooner than another
/// thread can wake.
constexpr int64_t kRoundedPiece = 32'768;

template <typename T, typename Change>
void round_piece(const RoundedRow<T, Change>& row, int64_t first, int64_t end) {
  round_columns(row, first, end);
}

#ifdef FWDGRAD_HAS_HIGHWAY
void round_piece(const RoundedRow<UpperHalf, float>& row, int64_t first, int64_t end) {
  round_columns_with_simd(row, first, end);
}
#endif

template <typename T, typename Change>
void add_rounded_on_cpu(const RoundedSum& sum) {
  const int64_t pieces = (sum.columns + kRoundedPiece - 1) / kRoundedPiece;
  parallel_for_each(sum.members * sum.rows * pieces, 1 + (kRoundedPiece / sum.columns),
                    [&](int64_t task) {
                      const int64_t line = task / pieces;
                      const int64_t first = task % pieces * kRoundedPiece;
                      round_piece(RoundedRow<T, Change>(sum, line / sum.rows, line % sum.rows),
                                  first, std::min(first + kRoundedPiece, sum.columns));
                    });
}

MemberRows member_rows(const at::Tensor& tensor) {
  return {
      .data = tensor.data_ptr(), .member_stride = tensor.stride(0), .row_stride = tensor.stride(1)};
}

/// The kernel of the operator. All tensors have the shape of `out`, and adjacent columns.
void add_rounded_kernel(const at::Tensor& out, const at::Tensor& base, const at::Tensor& change,
                        const std::optional<at::Tensor>& row_factors, double scale,
                        int64_t first_dither, int64_t dither_stride) {
  const RoundedSum sum{.out = member_rows(out),
                       .base = member_rows(base),
                       .change = member_rows(change),
                       .row_factors = row_factors ? member_rows(*row_factors) : MemberRows(),
                       .is_bfloat16 = out.scalar_type() == at::kBFloat16,
                       .has_float32_change = change.scalar_type() == at::kFloat,
                       .members = out.size(0),
                       .rows = out.size(1),
                       .columns = out.size(2),
                       .scale = static_cast<float>(scale),
                       .first_dither = static_cast<uint16_t>(first_dither),
                       .dither_stride = static_cast<uint16_t>(dither_stride)};
#ifdef FWDGRAD_HAS_CUDA
  if (out.is_cuda()) {
    const c10::cuda::CUDAGuard guard(out.device());
    add_rounded_on_gpu(sum, c10::cuda::getCurrentCUDAStream());
    C10_CUDA_KERNEL_LAUNCH_CHECK();
    return;
  }
#endif
  with_types_of<at::Half>(
      sum, [&]<typename T, typename Change>(T, Change) { add_rounded_on_cpu<T, Change>(sum); });
}

void through_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  at::native::cpu_fallback(op, stack);
}

// As an operator, it also reaches a device for which there is no kernel, by way of the CPU.
TORCH_LIBRARY(fwdgrad, library) {
  library.def(
      "add_rounded(Tensor(a!) out, Tensor base, Tensor change, Tensor? row_factors, float scale, "
      "int first_dither, int dither_stride) -> ()");
  library.impl("add_rounded", c10::DispatchKey::CPU, add_rounded_kernel);
  std::vector without_kernel{c10::DispatchKey::MPS, c10::DispatchKey::XPU};
#ifdef FWDGRAD_HAS_CUDA
  library.impl("add_rounded", c10::DispatchKey::CUDA, add_rounded_kernel);
#else
  without_kernel.push_back(c10::DispatchKey::CUDA);
#endif
  for (const auto key : without_kernel) {
    library.impl("add_rounded", key, torch::CppFunction::makeFromBoxedFunction<&through_cpu>());
  }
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

void add_rounded(const at::Tensor& out, const at::Tensor& base, const at::Tensor& change,
                 const at::Tensor& row_factors, double scale, const Dither& dither) {
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow("fwdgrad::add_rounded", "")
                             .typed<decltype(add_rounded_kernel)>();
  if (out.numel() == 0) {
    return;
  }
  const auto operand = [&](const at::Tensor& tensor) {
    return (tensor.stride(-1) == 1 ? tensor : tensor.contiguous()).expand_as(out);
  };
  const auto factors =
      row_factors.defined()
          ? std::optional(row_factors.to(at::kFloat).expand({out.size(0), out.size(1), 1}))
          : std::nullopt;
  const auto stride = static_cast<int64_t>((dither.key.value >> 16) & 0xFFFF) | 1;
  const int64_t first = static_cast<int64_t>(dither.key.value & 0xFFFF) +
                        (dither.first_member * kMemberDither) + (dither.first_value * stride);
  out.unsafeGetTensorImpl()->bump_version();
  const at::AutoDispatchBelowADInplaceOrView plainly;
  op.call(out, operand(base),
          operand(change.dtype() == out.dtype() ? change : change.to(at::kFloat)), factors, scale,
          first, stride);
}

at::Tensor add_without_bias(const at::Tensor& weights, const at::Tensor& changes, double scale,
                            const Dither& dither) {
  if (!has_16_bits(weights)) {
    return weights.add(changes, scale);
  }
  auto sums = weights.new_empty(changes.sizes());
  const std::array<int64_t, 3> shape{changes.size(0), 1, weights.numel()};
  add_rounded(sums.view(shape), weights.reshape(weights.numel()), changes.reshape(shape), {}, scale,
              dither);
  return sums;
}

void add_to_rows(const at::Tensor& result, const at::Tensor& weights, int64_t first,
                 const at::Tensor& change, double scale, Dither dither) {
  const auto all = at::atleast_1d(change);
  auto target = at::atleast_1d(result).narrow(0, first, all.size(0));
  const auto rows = at::atleast_1d(weights).narrow(0, first, all.size(0));
  dither.first_value = first * (all.numel() / all.size(0));
  if (!has_16_bits(weights)) {
    at::add_out(target, rows, all, scale);
  } else if (target.is_contiguous()) {
    add_rounded(target.view({1, 1, -1}), rows.flatten(), all.flatten(), {}, scale, dither);
  } else {
    target.copy_(add_without_bias(rows, all.unsqueeze(0), scale, dither)[0]);
  }
}

}  // namespace fwdgrad::detail
