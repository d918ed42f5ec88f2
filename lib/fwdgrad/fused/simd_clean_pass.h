// The unperturbed pass in the SIMD kernels.
//
// It calls few of LibTorch's operators: a step pushes their code out of cache, after which each
// takes longer than a small layer.
#pragma once

#include "fwdgrad/distributed/ranks.h"
#include "fwdgrad/fused/perceptron_batch.h"
#include "fwdgrad/kernels/pointwise.h"
#include "fwdgrad/runtime/simd_algebra.h"

namespace fwdgrad::detail {

/// Whether `inputs`, as in a `CleanPass`, are a view of the batch with a row for each example.
inline bool by_example(const at::Tensor& inputs) { return inputs.stride(0) == 1; }

/// The batch's loss as the kernels take it, with the padded tensors that it points into.
template <typename T>
class HeldLoss {
 public:
  /// `predictions` is `[classes, columns]` and contiguous. The examples must have no weights.
  HeldLoss(const PerceptronBatch& batch, at::Tensor predictions)
      : predictions_(std::move(predictions)),
        wanted_(batch.loss.labels.defined() ? batch.loss.labels.contiguous()
                                            : padded_transpose(batch.loss.targets)),
        loss_{.classes = predictions_.size(0),
              .examples = batch.examples(),
              .columns = predictions_.size(1),
              .labels = batch.loss.labels.defined() ? wanted_.const_data_ptr<int64_t>() : nullptr,
              .targets = batch.loss.labels.defined() ? nullptr : wanted_.const_data_ptr<T>(),
              .predictions = predictions_.const_data_ptr<T>(),
              .scale = batch.loss.scale} {}

  [[nodiscard]] const KernelLoss<T>& get() const { return loss_; }

 private:
  at::Tensor predictions_;
  at::Tensor wanted_;
  KernelLoss<T> loss_;
};

/// `clean_pass`, padded as by `padded_columns`. Long inputs stay `by_example`, without padding.
CleanPass simd_clean_pass(const PerceptronBatch& batch, bool with_derivatives, const Ranks& ranks);

}  // namespace fwdgrad::detail
