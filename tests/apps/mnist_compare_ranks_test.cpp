#include <sched.h>

#include <csignal>
#include <cstdlib>
#include <future>

#include "apps/mnist_compare_place.h"

namespace fwdgrad::testing {
namespace {

const std::string kGrid = "--widths 3 --populations 5 --lrs 0.01 --batch-size 2 --sigma 0.01 ";
const std::string kShortRuns = kGrid + "--methods bp,fg,es,fg+bootstrap --epochs 3";
const std::string kLongRun = kGrid + "--methods fg --epochs 200 --optimizer adam";

/// Gives each rank a working folder of its own, as on machines that share no files.
class Job : public ComparePlace {
 public:
  /// Runs a rank for each of `flags`. The launcher and each rank note their process ids.
  [[nodiscard]] apps::ProcessResult launch(const Words& flags) const {
    Words words{
        "sh",           "-c", R"(echo $$ > launcher.pid; exec "$@")", "sh", FWDGRAD_LAUNCHER,
        FWDGRAD_MPIEXEC};
    for (size_t rank = 0; rank < flags.size(); ++rank) {
      const auto home = "rank" + std::to_string(rank);
      fs::create_directory(folder / home);
      words.insert(words.end(),
                   {"-n", "1", "sh", "-c", R"(echo $$ > $0.pid; cd $0; exec "$@")", home});
      const auto own = command(flags[rank]);
      words.insert(words.end(), own.begin(), own.end());
      words.emplace_back(":");
    }
    words.pop_back();
    return apps::run_process(words, folder.path());
  }

  [[nodiscard]] apps::ProcessResult launch(size_t ranks, const std::string& flags) const {
    return launch(Words(ranks, flags + " --data ../tiny"));
  }

  /// Returns the output of a job that must succeed, with only rank 0 writing.
  // NOLINTNEXTLINE(modernize-use-nodiscard): often success is all that matters.
  std::string complete(size_t ranks, const std::string& flags) const {
    const auto result = launch(ranks, flags);
    CAPTURE(flags, result.output);
    REQUIRE(result.succeeded);
    for (size_t rank = 1; rank < ranks; ++rank) {
      REQUIRE(fs::is_empty(folder / ("rank" + std::to_string(rank))));
    }
    return result.output;
  }

  /// Runs two ranks, and sends `signal` to `target` once there is a checkpoint.
  [[nodiscard]] apps::ProcessResult interrupt(const std::string& flags, const std::string& target,
                                              int signal) const {
    auto job = std::async(std::launch::async, [&] { return launch(2, flags); });
    while (!fs::exists(folder / "rank0/out/checkpoint.pt")) {
      REQUIRE(job.wait_for(std::chrono::milliseconds(1)) == std::future_status::timeout);
    }
    REQUIRE(kill(std::stoi(read_file(folder / (target + ".pid"))), signal) == 0);
    return job.get();
  }
};

size_t occurrences(const std::string& text, const std::string& part) {
  size_t count = 0;
  for (size_t at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) {
    ++count;
  }
  return count;
}

/// The files round to four decimals or more, and float32 sums in another order stay within that.
void require_close(const fs::path& actual, const fs::path& expected, const char* column) {
  const auto rows = read_rows(actual);
  const auto wanted = read_rows(expected);
  REQUIRE(rows.size() == wanted.size());
  REQUIRE_FALSE(rows.empty());
  for (size_t i = 0; i < rows.size(); ++i) {
    REQUIRE_THAT(std::stod(rows[i].at(column)), WithinAbs(std::stod(wanted[i].at(column)), 2e-4));
  }
}

}  // namespace

TEST_CASE("Under mpirun, any ranks give one process's results and only rank 0 writes", "[app]") {
  Job job;
  job.results(kShortRuns + " --data tiny");
  cpu_set_t cores;
  REQUIRE(sched_getaffinity(0, sizeof(cores), &cores) == 0);
  for (const auto& [ranks, exchange] : {std::pair{1, "sums"}, {2, "slopes"}, {3, "sums"}}) {
    const auto name = "out" + std::to_string(ranks);
    const auto flags = kShortRuns + " --exchange " + exchange + " --out ";
    const auto output = job.complete(ranks, flags + name);
    CAPTURE(output);
    require_close(job.folder / "rank0" / name / "curves.csv", job.out / "curves.csv", "batch_loss");
    REQUIRE(occurrences(output, "Results are in") == 1);
    REQUIRE(occurrences(output, "such ranks") == (ranks > 1 ? 1 : 0));
    const int threads = std::stoi(output.substr(output.find(" with ") + 6));
    REQUIRE(threads <= std::max(CPU_COUNT(&cores) / ranks, 1));
  }
}

TEST_CASE("Under mpirun, a sweep tunes and diagnoses", "[app]") {
  Job job;
  const auto flags = kGrid + "--methods fg --epochs 1 --tune --diagnose --diagnose-samples 10";
  job.results(flags + " --data tiny");
  job.complete(2, flags + " --out out");
  require_close(job.folder / "rank0/out/trials.csv", job.out / "trials.csv", "lr");
  require_close(job.folder / "rank0/out/diagnosis.csv", job.out / "diagnosis.csv", "cosine");
}

TEST_CASE("Under mpirun, a rank that fails ends the job with its message, once", "[app]") {
  const Job job;
  const auto require_failure = [](const apps::ProcessResult& result, const std::string& cause) {
    CAPTURE(result.output);
    REQUIRE_FALSE(result.succeeded);
    REQUIRE(occurrences(result.output, "mnist_compare: error: ") == 1);
    REQUIRE_THAT(result.output, ContainsSubstring(cause));
  };
  const auto flags = kShortRuns + " --out out --data ../tiny";
  require_failure(job.launch({flags, flags, flags + "-nowhere"}), "error: rank 2: ");
  require_failure(job.launch({flags, flags + " --seed 5"}), "rank 1: its seed is 5");
  require_failure(job.launch(2, "--widths 0"), "--widths");
  REQUIRE(fs::is_empty(job.folder / "rank0"));

  // In the middle of a run, rank 0 cannot write its checkpoint.
  const auto resumable = kLongRun + " --out out --resume";
  fs::create_directories(job.folder / "rank0/out/checkpoint.pt.part/obstacle");
  require_failure(job.launch(2, resumable + " --checkpoint-seconds 0"), "checkpoint.pt.part");
  fs::remove_all(job.folder / "rank0/out/checkpoint.pt.part");
  job.complete(2, resumable);
}

TEST_CASE("Under mpirun, a job that is killed or interrupted resumes to the same bits", "[app]") {
  const Job job;
  job.complete(2, kLongRun + " --out unbroken");
  const auto out = job.folder / "rank0/out";
  const auto unbroken = job.folder / "rank0/unbroken";
  const auto flags = kLongRun + " --out out --resume";
  for (const auto& [target, signal] :
       {std::pair{"rank1", SIGKILL}, {"rank1", SIGTERM}, {"launcher", SIGINT}}) {
    fs::remove_all(out);
    const auto result = job.interrupt(flags + " --checkpoint-seconds 0", target, signal);
    CAPTURE(target, signal, result.output);
    REQUIRE(occurrences(result.output, "interrupted") == (signal == SIGKILL ? 0 : 1));
    REQUIRE_FALSE(result.succeeded);
    if (signal == SIGINT) {
      // The number of ranks may change.
      REQUIRE_THAT(job.complete(3, flags), ContainsSubstring("from step"));
      require_close(out / "curves.csv", unbroken / "curves.csv", "batch_loss");
    } else {
      REQUIRE_THAT(job.complete(2, flags), ContainsSubstring("from step"));
      REQUIRE(read_file(out / "curves.csv") == read_file(unbroken / "curves.csv"));
      REQUIRE(timeless_rows(out / "results.csv") == timeless_rows(unbroken / "results.csv"));
    }
  }
}

TEST_CASE("Under mpirun of another MPI, the ranks do not each run alone", "[app]") {
  const Job job;
  Words words = job.command(kShortRuns + " --data tiny");
  words.insert(words.begin(), {FWDGRAD_LAUNCHER, "env", "OMPI_COMM_WORLD_SIZE=2"});
  const auto result = apps::run_process(words, job.folder.path());
  REQUIRE_FALSE(result.succeeded);
  REQUIRE_THAT(result.output, ContainsSubstring("started 2 processes, but MPI sees 1"));
}

TEST_CASE("Under mpirun, step_benchmark prints one result", "[app]") {
  const Workplace place("step_benchmark");
  Words words = place.command("--width 20 --population 5 --steps 2");
  words.insert(words.begin(), {FWDGRAD_LAUNCHER, FWDGRAD_MPIEXEC, "-n", "2"});
  const auto result = apps::run_process(words, place.folder.path());
  CAPTURE(result.output);
  REQUIRE(result.succeeded);
  REQUIRE(occurrences(result.output, "milliseconds") == 1);
}

TEST_CASE("Launched processes can each run a sweep of their own", "[mpi]") {
  const Job job;
  const std::string flags = kShortRuns + " --data ../tiny --out out --seed ";
  setenv("FWDGRAD_NO_MPI", "1", /*replace=*/1);
  const auto result = job.launch({flags + "1", flags + "2"});
  unsetenv("FWDGRAD_NO_MPI");
  CAPTURE(result.output);
  REQUIRE(result.succeeded);
  REQUIRE(fs::exists(job.folder / "rank0/out/results.csv"));
  REQUIRE(fs::exists(job.folder / "rank1/out/results.csv"));
}

TEST_CASE("Slurm's tasks say so when they work alone for want of MPI", "[mpi]") {
  const Job job;
  setenv("SLURM_STEP_NUM_TASKS", "2", /*replace=*/1);
  const auto result = job.run(kShortRuns + " --data tiny");
  unsetenv("SLURM_STEP_NUM_TASKS");
  CAPTURE(result.output);
  REQUIRE(result.succeeded);
  REQUIRE_THAT(result.output, ContainsSubstring("each does all the work alone"));
}

}  // namespace fwdgrad::testing
