// Private LibTorch API: the operator through which torch.compile reaches oneDNN.
#include "fwdgrad/layers/fast_product.h"

#include <ATen/Context.h>
#include <ATen/Version.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/linear.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <optional>

#include "fwdgrad/runtime/parallel.h"
#include "fwdgrad/runtime/process_switches.h"
#include "fwdgrad/runtime/rounding.h"
#include "fwdgrad/runtime/simd_algebra.h"

namespace fwdgrad::detail {
namespace {

/// A product with fewer multiplications does not repay oneDNN's setting up.
constexpr int64_t kLeastOneDnnWork = int64_t{1} << 21;

/// oneDNN rearranges its second matrix before it multiplies. For at most this many rows, that would
/// take as long as the product, so the rows go second.
constexpr int64_t kFewRows = 64;
/// Without AVX-512, MKL is ahead of oneDNN from this many rows on, unless the weight is large.
constexpr int64_t kManyRows = 256;
constexpr int64_t kLargeWeight = int64_t{1} << 20;

/// Returns `left` times the transpose of `right`, by `one_dnn`.
at::Tensor product_by(const c10::OperatorHandle& one_dnn, const at::Tensor& left,
                      const at::Tensor& right) {
  // The bias, and an activation with its constants and its algorithm.
  torch::jit::Stack stack{
      left, right, c10::IValue(), "none", c10::List<std::optional<at::Scalar>>(), c10::IValue()};
  const c10::impl::ExcludeDispatchKeyGuard no_autograd(c10::autograd_dispatch_keyset);
  one_dnn.callBoxed(stack);
  return stack.back().toTensor();
}

/// Whether oneDNN can multiply in this 16-bit dtype on this processor. If it cannot, LibTorch takes
/// a loop that is many times slower than float32.
bool processor_multiplies(at::ScalarType dtype) {
  const auto ask = [](const char* name) {
    const auto op = c10::Dispatcher::singleton().findSchema({name, ""});
    return op && op->typed<bool()>().call();
  };
  static const bool bfloat16 = ask("mkldnn::_is_mkldnn_bf16_supported");
  static const bool float16 = ask("mkldnn::_is_mkldnn_fp16_supported");
  return dtype == at::kBFloat16 ? bfloat16 : float16;
}

/// Converts a block of the input and of the weight at a time, so that neither is held in 32 bits.
at::Tensor linear_through_float32(
    const at::Tensor& input, const at::Tensor& weight,
    const std::function<at::Tensor(const at::Tensor&, const at::Tensor&)>& linear) {
  constexpr int64_t kConvertedValues = int64_t{1} << 18;
  const auto rows = input.flatten(0, -2);
  const int64_t block = std::max<int64_t>(kConvertedValues / rows.size(1), 128);
  const auto output = rows.new_empty({rows.size(0), weight.size(0)});
  for (int64_t row = 0; row < rows.size(0); row += block) {
    const auto inputs = rows.slice(0, row, row + block).to(at::kFloat);
    for (int64_t unit = 0; unit < weight.size(0); unit += block) {
      output.slice(0, row, row + block)
          .slice(1, unit, unit + block)
          .copy_(linear(inputs, weight.slice(0, unit, unit + block).to(at::kFloat)));
    }
  }
  return output.unflatten(0, input.sizes().slice(0, input.dim() - 1));
}

#ifdef FWDGRAD_HAS_HIGHWAY
/// The kernel takes a strip of this many rows at a time, and skips the zeros to its left.
constexpr int64_t kStripRows = 12;
constexpr int64_t kStripColumns = 4 * kMaxLanes;

template <typename T>
void add_in_strips(const at::Tensor& outputs, const at::Tensor& upper, const at::Tensor& right) {
  const int64_t depth = upper.size(1);
  const int64_t columns = outputs.size(2);
  const int64_t panels = round_up(columns, kStripColumns) / kStripColumns;
  const auto left = rows_of<const T>(upper);
  const Rows<T> all_out{.data = outputs.data_ptr<T>(), .stride = outputs.stride(1)};
  const Rows<const T> all_right{.data = right.const_data_ptr<T>(), .stride = right.stride(1)};
  parallel_for_each(outputs.size(0) * panels, 1, [&](int64_t task) {
    const int64_t member = task / panels;
    const int64_t column = task % panels * kStripColumns;
    const int64_t width = std::min(kStripColumns, columns - column);
    // Rows that lie a power of two apart would compete for a few lines of the cache.
    const auto panel = c10::GetCPUAllocator()->allocate(depth * kStripColumns * sizeof(T));
    const Rows<T> packed{.data = static_cast<T*>(panel.get()), .stride = kStripColumns};
    for (int64_t k = 0; k < depth; ++k) {
      std::copy_n(all_right.at(k, (member * right.stride(0)) + column), width, packed.at(k));
    }
    for (int64_t row = 0; row < upper.size(0); row += kStripRows) {
      multiply<T>({.out = all_out.from(row, (member * outputs.stride(0)) + column),
                   .left = left.from(row, row),
                   .right = packed.from(row),
                   .rows = std::min(kStripRows, upper.size(0) - row),
                   .depth = depth - row,
                   .columns = width,
                   .accumulate = true});
    }
  });
}
#endif

}  // namespace

at::Tensor fast_linear(const at::Tensor& input, const at::Tensor& weight) {
  // Only a LibTorch that was built with oneDNN has it.
  static const auto one_dnn =
      c10::Dispatcher::singleton().findSchema({"mkldnn::_linear_pointwise", ""});
  const auto rows = input.contiguous();
  // A few rows do not repay converting the weight.
  if (rows.is_cpu() && has_16_bits(rows) && rows.numel() >= 16 * weight.size(1) &&
      !processor_multiplies(rows.scalar_type())) {
    return linear_through_float32(rows, weight, fast_linear);
  }
  const bool dense_weight = weight.is_contiguous() || weight.t().is_contiguous();
  static const bool mkl_keeps_up = at::hasMKL() && at::get_cpu_capability() == "AVX2";
  if (!one_dnn || !rows.is_cpu() || rows.scalar_type() != at::kFloat || rows.dim() < 2 ||
      rows.numel() * weight.size(0) < kLeastOneDnnWork || !dense_weight ||
      (mkl_keeps_up && rows.numel() >= kManyRows * weight.size(1) &&
       weight.numel() < kLargeWeight) ||
      !UnfusedKernels::user_allows_mkldnn()) {
    return at::linear(rows, weight).contiguous();
  }
  const int64_t count = rows.numel() / weight.size(1);
  if (count > kFewRows || weight.size(0) < 4 * count || !weight.is_contiguous()) {
    return product_by(*one_dnn, rows, weight);
  }
  const auto columns = product_by(*one_dnn, weight, rows.flatten(0, -2));
  return columns.t().contiguous().unflatten(0, rows.sizes().slice(0, rows.dim() - 1));
}

void add_triangular_products(const at::Tensor& outputs, const at::Tensor& upper,
                             const at::Tensor& right) {
  const auto add_by_libtorch = [&](const at::Tensor& sums, const at::Tensor& columns) {
    sums.baddbmm_(upper.expand({outputs.size(0), -1, -1}), columns);
  };
#ifdef FWDGRAD_HAS_HIGHWAY
  if (outputs.is_cpu() && outputs.stride(2) == 1 && right.stride(2) == 1) {
    // The kernel takes only whole vectors of columns.
    const int64_t whole = outputs.size(2) / kMaxLanes * kMaxLanes;
    with_type_of(outputs, [&]<typename T>(T /*zero*/) {
      add_in_strips<T>(outputs.narrow(2, 0, whole), upper.contiguous(), right);
    });
    if (whole < outputs.size(2)) {
      add_by_libtorch(outputs.slice(2, whole), right.slice(2, whole));
    }
    return;
  }
#endif
  add_by_libtorch(outputs, right);
}

}  // namespace fwdgrad::detail
