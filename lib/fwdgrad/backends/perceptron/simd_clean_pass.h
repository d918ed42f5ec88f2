// The unperturbed pass in the SIMD kernels.
//
// It calls few of LibTorch's operators: a step pushes their code out of cache, after which each
// takes longer than a small layer.
#pragma once

#include "fwdgrad/backends/perceptron/perceptron_batch.h"
#include "fwdgrad/distributed/ranks.h"

namespace fwdgrad::detail {

/// Whether `inputs`, as in a `CleanPass`, are a view of the batch with a row for each example.
inline bool by_example(const at::Tensor& inputs) { return inputs.stride(0) == 1; }

/// `clean_pass`, padded as by `padded_columns`. Long inputs stay `by_example`, without padding.
CleanPass simd_clean_pass(const PerceptronBatch& batch, bool with_derivatives, const Ranks& ranks);

}  // namespace fwdgrad::detail
