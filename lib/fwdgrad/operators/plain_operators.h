// Stand-ins for the fused kernels that LibTorch takes on a GPU, and that no switch turns off.
//
// - LSTM and GRU end each time step in a kernel with no forward-mode derivative or batching rule.
// - Dropout makes another mask from the generator's state in a batched pass than in a single one,
//   so that a member's loss could not be compared with the unperturbed one.
//
// plain_transformer.cpp adds stand-ins for the fused operators of a transformer in evaluation mode.
#pragma once

#include <c10/core/DispatchKey.h>

namespace fwdgrad::detail {

/// While a thread includes this key, plain operators take the place of those kernels.
inline constexpr auto kPlainOperatorsKey = c10::DispatchKey::TESTING_ONLY_GenericWrapper;

}  // namespace fwdgrad::detail
