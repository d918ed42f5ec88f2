#include "fwdgrad/fused/simd_clean_pass.h"

#include <ATen/ops/constant_pad_nd.h>

#include <algorithm>

#include "fwdgrad/kernels/dots.h"
#include "fwdgrad/kernels/pointwise.h"
#include "fwdgrad/runtime/simd_algebra.h"

namespace fwdgrad::detail {
namespace {

/// With fewer multiplications in a layer, or for each of its outputs, a rank computes it all sooner
/// than the ranks could exchange their parts.
constexpr int64_t kWorkForRanks = 30'000'000;
constexpr int64_t kInputsForRanks = 512;

/// `simd_affine` for `inputs` that are `by_example`.
at::Tensor dot_affine(const at::Tensor& weight, const at::Tensor& bias, const at::Tensor& inputs) {
  const auto left = with_adjacent_columns(weight);
  const auto biases = bias.contiguous();
  const int64_t examples = inputs.size(1);
  auto result = inputs.new_empty({left.size(0), padded_columns(examples)});
  with_type_of(inputs, [&]<typename T>(T /*zero*/) {
    const auto out = rows_of<T>(result);
    for_each_tile(left.size(0), left.numel() * examples, [&](int64_t first, int64_t count) {
      multiply(DotProducts<T>{.out = out.from(first),
                              .left = rows_of<const T>(left).from(first),
                              .right = {inputs.const_data_ptr<T>(), inputs.stride(1)},
                              .rows = count,
                              .depth = left.size(1),
                              .columns = examples,
                              .bias = biases.const_data_ptr<T>() + first});
      for (int64_t i = first; i < first + count; ++i) {
        std::fill(out.at(i, examples), out.at(i + 1), 0);
      }
    });
  });
  return result;
}

at::Tensor layer_output(const at::Tensor& weight, const at::Tensor& bias, const at::Tensor& inputs,
                        int64_t examples, const Ranks& ranks) {
  const auto affine = by_example(inputs) ? dot_affine : simd_affine;
  if (!ranks.shares_rows(inputs) || weight.numel() * examples < kWorkForRanks ||
      weight.size(1) < kInputsForRanks) {
    return affine(weight, bias, inputs);
  }
  ranks.agree();  // Rows that came from different weights or batches must not be mixed.
  // The padding is not sent, since it depends on each rank's processor.
  const auto rows =
      ranks.by_rows(weight.size(0), examples, inputs, [&](int64_t first, int64_t count) {
        return affine(weight.narrow(0, first, count), bias.narrow(0, first, count), inputs)
            .narrow(1, 0, examples);
      });
  return at::constant_pad_nd(rows, {0, padded_columns(examples) - examples});
}

at::Tensor simd_activate(Activation activation, const at::Tensor& before) {
  if (activation != Activation::kRelu) {
    return activate(activation, before);
  }
  auto after = before.new_empty(before.sizes());
  with_type_of(before, [&]<typename T>(T /*zero*/) {
    for_each_tile(after.size(0), kMoveWork * after.numel(), [&](int64_t first, int64_t count) {
      activate_sum<T>(Nonlinearity::kRelu, rows_of<const T>(before).at(first), nullptr, 0,
                      std::span(rows_of<T>(after).at(first), count * after.size(1)));
    });
  });
  return after;
}

template <typename T>
void score(const PerceptronBatch& batch, CleanPass& pass) {
  const at::Tensor& logits = pass.before.back();
  const bool classifies = batch.loss.labels.defined();
  pass.predictions = classifies ? logits.new_empty(logits.sizes()) : logits;
  const HeldLoss<T> held(batch, pass.predictions);
  const KernelLoss<T>& loss = held.get();
  if (classifies) {
    loss.softmax(logits.const_data_ptr<T>(), pass.predictions.data_ptr<T>());
  }
  double mean = 0;
  loss.losses(logits.const_data_ptr<T>(), std::span(&mean, 1));
  pass.loss = logits.new_empty({});
  *pass.loss.data_ptr<T>() = static_cast<T>(mean);
}

}  // namespace

CleanPass simd_clean_pass(const PerceptronBatch& batch, bool with_derivatives, const Ranks& ranks) {
  CleanPass pass;
  pass.noise_inputs.push_back(batch.inputs.size(1) < kLongDots
                                  ? padded_transpose(batch.inputs)
                                  : with_adjacent_columns(batch.inputs).t());
  for (size_t l = 0; l < batch.layers(); ++l) {
    pass.before.push_back(layer_output(batch.weight(l), batch.bias(l), pass.noise_inputs[l],
                                       batch.examples(), ranks));
    if (l + 1 < batch.layers()) {
      pass.after.push_back(simd_activate(batch.activation, pass.before[l]));
      pass.noise_inputs.push_back(pass.after[l]);
      if (with_derivatives) {
        pass.derivatives.push_back(derivative(batch.activation, pass.before[l], pass.after[l]));
      }
    }
  }
  with_type_of(batch.inputs, [&]<typename T>(T /*zero*/) { score<T>(batch, pass); });
  return pass;
}

}  // namespace fwdgrad::detail
