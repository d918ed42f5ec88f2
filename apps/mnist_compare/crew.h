// How several ranks share a sweep. Rank 0 runs it as one process would, and alone touches the
// output folder. It tells the others which run is next and when to step, so they need no file
// system in common.
#pragma once

#include <filesystem>
#include <optional>

#include "apps/mnist_compare/experiments/training.h"
#include "fwdgrad/distributed/communicator.h"

namespace fwdgrad::apps {

/// Rank 0's side.
class Crew {
 public:
  explicit Crew(Communicator& ranks) : ranks_(ranks) {}

  /// Has the others start `run`, from `checkpoint` unless that is empty. A trial runs on the
  /// validation experiment.
  void start(const Run& run, bool trial, const std::filesystem::path& checkpoint);

  /// Has the others take a step, and returns 0. If any rank has been interrupted, they stop
  /// instead, and it returns the signal.
  [[nodiscard]] int step();

  /// Lets the others end. Throws `Stopped` if any rank has been interrupted.
  void dismiss();

 private:
  Communicator& ranks_;
};

/// Every other rank's side: follows rank 0 until it is dismissed, or throws `Stopped`.
void follow_sweep(Communicator& ranks, Experiment experiment,
                  const std::optional<Experiment>& validation);

}  // namespace fwdgrad::apps
