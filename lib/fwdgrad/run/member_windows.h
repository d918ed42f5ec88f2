// Runs one window of an unrolled problem for many members, each with its own weights and state.
#pragma once

#include <cstdint>
#include <string>

#include "fwdgrad/core/unroll.h"
#include "fwdgrad/trace/loss_runner.h"

namespace fwdgrad::detail {

/// Returns views of one member's part of `stacked`.
UnrollState state_of_member(UnrollState stacked, int64_t member);

/// Throws unless `state`, which `source` gave, has the tensors of `stacked` without their first
/// `dims` dimensions.
void check_state(const char* source, const UnrollState& state, const UnrollState& stacked,
                 int64_t dims);

/// The first dimension of every tensor here counts the members.
struct MemberWindows {
  LossRunner& runner;
  const Unroll& unroll;
  at::TensorList parameters;
  /// A tensor for each parameter.
  at::TensorList weights;
  const UnrollState& states;

  struct Outcome {
    UnrollState states;
    /// In float64.
    at::Tensor losses;
    /// Why members were run one at a time. It is empty if they were not.
    std::string loop_reason{};
  };

  /// Runs `chunk` members in each pass, or one at a time if `chunk` is 0 or batching fails.
  [[nodiscard]] Outcome run(int64_t chunk) const;
};

}  // namespace fwdgrad::detail
