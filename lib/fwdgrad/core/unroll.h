// An unrolled problem carries a state through an episode, which is cut into windows.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <vector>

namespace fwdgrad {

/// All that one member carries from a window to the next. Its tensors keep their shapes and dtypes,
/// and may be integers, such as a place in the data.
using UnrollState = std::vector<at::Tensor>;

struct UnrollResult {
  UnrollState state;
  /// The window's loss, a scalar.
  at::Tensor loss;
};

/// Runs one window from a state, at the current parameters. It may change that state in place.
using Unroll = std::function<UnrollResult(UnrollState)>;

/// Throws unless `state`, which `source` gave, has the tensors of `stacked` without their first
/// `dims` dimensions.
inline void check_state(const char* source, const UnrollState& state, const UnrollState& stacked,
                        int64_t dims) {
  TORCH_CHECK_VALUE(state.size() == stacked.size(), "fwdgrad: the state has ", stacked.size(),
                    " tensors, but ", source, " gave ", state.size(), ".");
  for (size_t i = 0; i < state.size(); ++i) {
    const auto shape = stacked[i].sizes().slice(dims);
    const at::Tensor& given = state[i];
    TORCH_CHECK_VALUE(
        given.defined() && given.sizes() == shape &&
            given.scalar_type() == stacked[i].scalar_type(),
        "fwdgrad: tensor ", i, " of the state must stay ", stacked[i].scalar_type(), " of shape ",
        shape, ", but ", source, " gave ",
        given.defined() ? c10::str(given.scalar_type(), " of shape ", given.sizes()) : "none", ".");
  }
}

}  // namespace fwdgrad
