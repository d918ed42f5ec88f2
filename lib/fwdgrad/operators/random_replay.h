// Gives every run of a closure the random numbers of the first.
#pragma once

#include <functional>
#include <map>
#include <optional>

#include "fwdgrad/runtime/generator_states.h"

namespace fwdgrad::detail {

/// Serves one step. The first run that draws takes its numbers from the global generators. Later
/// runs borrow the generators for one operator at a time and put them back, so another thread that
/// draws meanwhile, such as a data loader, never gets the same numbers twice.
class RandomReplay {
 public:
  explicit RandomReplay(at::Device device) : device_(device) {}

  /// A run that does not reach `finish_run` is drawn again by the next.
  void start_run();
  void finish_run() { is_recorded_ = !starts_.empty(); }

  /// Calls `draw`, an operator that may take numbers from the global generators.
  void call(const std::function<void()>& draw);

  /// Puts the global generators back to where they stood before the step's first draw.
  void rewind() const;

 private:
  at::Device device_;
  /// The generators' states before the first draw, and before each later draw that did not start
  /// where the previous one ended. The key is the draw's number in its run.
  std::map<int64_t, GeneratorStates> starts_;
  /// Where the run's previous draw ended.
  std::optional<GeneratorStates> latest_;
  int64_t draws_ = 0;
  bool is_recorded_ = false;
};

}  // namespace fwdgrad::detail
