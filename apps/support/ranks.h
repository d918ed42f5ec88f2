// Lets an app run as several processes, under mpirun or srun.
#pragma once

#include <CLI/CLI.hpp>
#include <exception>
#include <functional>
#include <memory>

#include "fwdgrad/distributed/communicator.h"
#include "fwdgrad/distributed/sharding.h"

namespace fwdgrad::apps {

using Ranks = std::shared_ptr<Communicator>;

/// Unwinds an app that has been interrupted. All ranks must throw it together.
struct Stopped : std::exception {
  explicit Stopped(int number) : signal(number) {}

  int signal;
};

/// As `run_app`, with the ranks that a launcher started. Without one, there is a single rank and
/// MPI is not even loaded. Rank 0 speaks for all: it alone prints, also another's error, and its
/// exit status is the job's.
int run_app_on_ranks(const char* name, const char* description,
                     const std::function<void(CLI::App&, const Ranks&)>& body);

/// Adds `--exchange`.
void add_exchange_flag(CLI::App& app, Exchange& exchange);

}  // namespace fwdgrad::apps
