// Knows which run of a closure made a tensor, and so what the closure keeps between its runs, and
// how much memory a run takes.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "fwdgrad/operators/unwrapped.h"

namespace fwdgrad::detail {

/// How much memory a run took, in bytes for each of its members.
struct Footprint {
  /// The most of operators' results that was alive at once, to a sixteenth. That leaves out
  /// tangents, and an operator's own workspace.
  int64_t peak = 0;
  int64_t largest_argument = 0;
  /// The number of results that took new memory, and their total.
  int64_t results = 0;
  int64_t total = 0;
};

/// Serves one step. It goes by a tensor's memory, so a view counts as the tensor that it shows.
class Provenance {
 public:
  void start_run();

  /// Notes new memory that the current run has made.
  void note_made(const Unwrapped& tensor);
  /// Notes a view of a perturbed parameter, whose memory no run made.
  void note_view(const Unwrapped& view);
  /// Throws if an earlier run made the tensor for many members at once.
  void note_read(const Unwrapped& tensor);
  void forget(const Unwrapped& tensor);

  [[nodiscard]] bool made_by_this_run(const Unwrapped& tensor) const;
  /// Of the latest run.
  [[nodiscard]] const Footprint& footprint() const { return footprint_; }
  /// From now on, a run that passes either part of `limit` is ended with a `c10::Error`. An
  /// argument that is too large ends it before its operator has taken any memory.
  void limit_footprint(std::optional<Footprint> limit) { limit_ = limit; }
  /// Whether any run has read what an earlier one made.
  [[nodiscard]] bool carried_over() const { return carried_over_; }
  /// Whether anything that a run made is still alive.
  [[nodiscard]] bool anything_kept();
  /// Throws if anything that was made for many members at once is still alive, even after a call of
  /// `collect_garbage`, if that is set.
  void refuse_kept_batches(const std::function<void()>& collect_garbage);

 private:
  struct Made {
    c10::weak_intrusive_ptr<c10::StorageImpl> memory;
    int64_t run;
    bool batched;
    int64_t bytes;
  };

  void check_limit() const;
  [[nodiscard]] bool any_batch_kept();
  void forget_freed();
  /// Does that less often as more is alive, so that it costs little for each tensor.
  void make_room();

  std::unordered_map<const c10::StorageImpl*, Made> made_;
  /// Each with whether it is of many members at once.
  std::vector<std::pair<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>, bool>>
      views_;
  /// The size of those two when what had been freed was last taken out of them.
  size_t alive_ = 0;
  /// Of `made_`, some of which may have been freed.
  int64_t bytes_ = 0;
  Footprint footprint_;
  std::optional<Footprint> limit_;
  int64_t run_ = 0;
  bool earlier_runs_kept_ = false;
  bool carried_over_ = false;
};

}  // namespace fwdgrad::detail
