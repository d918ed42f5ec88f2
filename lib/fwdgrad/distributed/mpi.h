// Communicators over MPI. Link fwdgrad::mpi for these.
#pragma once

#include <memory>

#include "fwdgrad/distributed/communicator.h"

namespace fwdgrad {

/// Returns the communicator of all the processes that `mpirun` started, or of this one alone if it
/// was run directly. All must call it, from one thread. Unless the program has started MPI, this
/// does, and ends it when the program ends.
///
/// Destroying a communicator waits until the other ranks next use or destroy theirs. Do so before
/// any `MPI_Finalize` of your own. If the others may be waiting in an MPI call of yours, catch
/// errors while it still lives, and call `MPI_Abort`.
std::shared_ptr<Communicator> mpi_world();

/// The same for the processes of a `comm` of your own: pass `MPI_Comm_c2f(comm)`. It works on a
/// duplicate, so its messages never meet yours.
std::shared_ptr<Communicator> mpi_communicator(int handle);

}  // namespace fwdgrad
