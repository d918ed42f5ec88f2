// Low-rank noise that is never formed (Sarkar et al. 2025, arXiv:2511.16652). A member's layer is
// W h + step A (R^T h) / sqrt(r), so all members share one large product with W, and the sum of
// d_s A_s R_s^T over a chunk is one more.
#pragma once

#include <memory>

#include "fwdgrad/core/measurer.h"
#include "fwdgrad/fused/perceptron_batch.h"

namespace fwdgrad::detail {

/// The request's directions must be standard and of low rank. With `split_batch`, each member sees
/// only its own run of the examples.
std::unique_ptr<Measurer> low_rank_measurer(Request request, const PerceptronBatch& batch,
                                            bool split_batch);

}  // namespace fwdgrad::detail
