#include "apps/support/ranks.h"

#include <dlfcn.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <optional>
#include <tuple>

#include "apps/support/app.h"
#include "apps/support/flags.h"

namespace fwdgrad::apps {
namespace {

class SingleRank final : public Communicator {
 public:
  SingleRank() : Communicator(/*rank=*/0, /*size=*/1) {}

 protected:
  void all_gather(std::span<const char> own, std::span<char> all) override {
    std::ranges::copy(own, all.begin());
  }
  // Its own values are already the first's, and the sum.
  void copy_from_first(std::span<char> /*bytes*/) override {}
  void all_reduce(std::span<float> /*values*/) override {}
  void all_reduce(std::span<double> /*values*/) override {}
};

/// How many processes a launcher says it has started. MPICH's mpirun and `srun --mpi=pmi2` set the
/// first variable, and Open MPI's the second. PMIx has none for this.
int64_t launched_processes() {
  const char* under_pmix = std::getenv("PMIX_RANK") != nullptr ? "SLURM_STEP_NUM_TASKS" : "";
  for (const char* name : {"PMI_SIZE", "OMPI_COMM_WORLD_SIZE", under_pmix}) {
    if (const char* count = std::getenv(name)) {
      return std::strtoll(count, nullptr, 10);
    }
  }
  return 1;
}

/// Merely linking MPI would slow every start, and its libraries take over signals as they load.
Ranks load_mpi_world() {
#ifdef FWDGRAD_MPI_LIBRARY
  Dl_info main_library{};
  dladdr(reinterpret_cast<const void*>(&is_unbiased), &main_library);
  const auto path =
      std::filesystem::path(main_library.dli_fname).replace_filename(FWDGRAD_MPI_LIBRARY);
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL);
  void* entry = library != nullptr ? dlsym(library, "fwdgrad_detail_mpi_world") : nullptr;
  if (entry == nullptr) {
    throw std::runtime_error(fmt::format("cannot load MPI for several processes: {}", dlerror()));
  }
  Ranks world;
  reinterpret_cast<void (*)(Ranks*)>(entry)(&world);
  return world;
#else
  throw std::runtime_error(
      "this was started as several processes, but built without MPI. Build it again where CMake "
      "finds MPI, or set FWDGRAD_NO_MPI=1 for processes that each work alone");
#endif
}

Ranks launched_ranks() {
  const int64_t launched = launched_processes();
  if (std::getenv("FWDGRAD_NO_MPI") != nullptr) {
    return std::make_shared<SingleRank>();
  }
  if (launched <= 1) {
    const char* tasks = std::getenv("SLURM_STEP_NUM_TASKS");
    if (tasks != nullptr && std::strtoll(tasks, nullptr, 10) > 1) {
      spdlog::warn(
          "srun started several tasks without MPI, so each does all the work alone. To share it, "
          "pass --mpi=pmi2 or --mpi=pmix; if this is meant, set FWDGRAD_NO_MPI=1");
    }
    return std::make_shared<SingleRank>();
  }
  Ranks world = load_mpi_world();
  if (world->size() != launched) {
    throw std::runtime_error(
        fmt::format("the launcher started {} processes, but MPI sees {}. Use the mpirun of the MPI "
                    "that this was built with, or under Slurm the --mpi that suits it (pmix for "
                    "Open MPI 5), or set FWDGRAD_NO_MPI=1 for processes that each work alone",
                    launched, world->size()));
  }
  return world;
}

void fall_silent() {
  spdlog::set_level(spdlog::level::off);
  std::ignore = std::freopen("/dev/null", "w", stdout);
}

}  // namespace

int run_app_on_ranks(const char* name, const char* description,
                     const std::function<void(CLI::App&, const Ranks&)>& body) {
  // It outlives the printing of an error, since its end waits for the others.
  Ranks ranks;
  std::optional<int> stopped_status;
  const auto run_together = [&](CLI::App& app) {
    try {
      body(app, ranks);
    } catch (const Stopped& stopped) {
      stopped_status = 128 + stopped.signal;
    }
    ranks->gather({});  // So that rank 0 hears of a failure at the very end.
  };
  const int status = run_app(name, description, [&](CLI::App& app) {
    ranks = launched_ranks();
    if (ranks->rank() > 0) {
      fall_silent();
    }
    try {
      run_together(app);
    } catch (const std::exception& error) {
      if (dynamic_cast<const RankFailure*>(&error) == nullptr) {
        ranks->fail(error.what());
      }
      if (ranks->rank() == 0) {
        throw;
      }
    }
  });
  return status == 0 && ranks->rank() == 0 ? stopped_status.value_or(0) : status;
}

void add_exchange_flag(CLI::App& app, Exchange& exchange) {
  add_choice(app, "--exchange", exchange,
             "Under mpirun, ranks send their partial sums, or only the slopes for a slow network");
}

}  // namespace fwdgrad::apps
