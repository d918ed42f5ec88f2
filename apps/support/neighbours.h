// The ranks that run on one machine, and so must share its cores and GPUs.
#pragma once

#include "fwdgrad/distributed/communicator.h"

namespace fwdgrad::apps {

struct Neighbours {
  /// How many lower ranks run on this machine.
  int place = 0;
  /// The most threads that every rank can run without taking another's core: at least 1.
  int cores_each = 1;
};

/// All ranks must call it. It counts only the cores that each is allowed, as by a launcher's
/// binding.
Neighbours find_neighbours(Communicator& ranks);

}  // namespace fwdgrad::apps
