// An unrolled problem carries a state through an episode, which is cut into windows.
#pragma once

#include <ATen/core/Tensor.h>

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

}  // namespace fwdgrad
