// Packed sequences, with tangents and in batches.
//
// LibTorch has no forward-mode rule for packing. It also reads the batch sizes through a pointer,
// which functorch's wrappers do not have. Those sizes are always on the CPU, so no device waits.
#pragma once

#include "fwdgrad/operators/invocation.h"

namespace fwdgrad::detail {

torch::jit::Stack pack_sequences(const Invocation& call);
torch::jit::Stack pad_sequences(const Invocation& call);

/// For the overloads of `lstm`, `gru`, `rnn_tanh` and `rnn_relu` that take packed data.
torch::jit::Stack recur_over_packed(const Invocation& call);

}  // namespace fwdgrad::detail
