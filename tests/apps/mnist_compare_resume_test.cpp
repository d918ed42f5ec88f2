#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <thread>

#include "apps/mnist_compare_place.h"
#include "apps/support/report/output_file.h"
#include "support/file_size_limit.h"

namespace fwdgrad::testing {
namespace {

const std::string kShortSweep =
    "--data tiny --methods bp,es --widths 3 --populations 2 --lrs 0.1 --batch-size 2 --epochs 9";

/// Resumes into the folder `again`, and compares its files with those of the latest sweep.
void require_resumes(const ComparePlace& place, const std::string& flags) {
  place.output(flags + " --resume --out again");
  for (const auto* name :
       {"results.csv", "curves.csv", "trials.csv", "accuracy.csv", "diagnosis.csv"}) {
    CAPTURE(name);
    if (fs::exists(place.out / name)) {
      REQUIRE(timeless_rows(place.folder / "again" / name) == timeless_rows(place.out / name));
    }
  }
  REQUIRE(read_file(place.folder / "again/curves.gp") == read_file(place.out / "curves.gp"));
  REQUIRE_FALSE(fs::exists(place.folder / "again/checkpoint.pt"));
}

/// Cuts a file off, `more` bytes after its first `lines`.
void cut_after(const fs::path& path, int lines, size_t more = 0) {
  const auto text = read_file(path);
  size_t end = 0;
  for (int line = 0; line < lines; ++line) {
    end = text.find('\n', end) + 1;
  }
  write_file(path, text.substr(0, end + more));
}

/// Starts `command`, sends it `signal` once `file` exists, and returns its status.
int signal_when_there(Words command, const fs::path& folder, const fs::path& file, int signal) {
  std::vector<char*> arguments;
  for (auto& word : command) {
    arguments.push_back(word.data());
  }
  arguments.push_back(nullptr);
  const pid_t child = fork();
  if (child == 0) {
    _exit(chdir(folder.c_str()) == 0 ? execv(arguments[0], arguments.data()) : 1);
  }
  REQUIRE(child > 0);
  int status = 0;
  while (!fs::exists(folder / file)) {
    REQUIRE(waitpid(child, &status, WNOHANG) == 0);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  kill(child, signal);
  REQUIRE(waitpid(child, &status, 0) == child);
  return status;
}

}  // namespace

TEST_CASE("A sweep resumes from whatever a kill can leave", "[app][resume]") {
  ComparePlace place;
  place.results(kShortSweep);
  const auto again = place.folder / "again";
  fs::copy(place.out, again);

  SECTION("no folder") { fs::remove_all(again); }
  SECTION("part of the settings, or the empty files that release 0.1 began with") {
    fs::remove_all(again);
    fs::create_directory(again);
    write_file(again / "settings.toml.part", "# Writ");
    for (const auto* name : {"results.csv", "curves.csv", "settings.toml"}) {
      write_file(again / name, "");
    }
  }
  SECTION("part of a header") {
    cut_after(again / "results.csv", 0, 9);
    fs::remove(again / "curves.csv");
  }
  SECTION("part of a curve, and of a checkpoint") {
    cut_after(again / "results.csv", 2);
    cut_after(again / "curves.csv", 40, 14);
    write_file(again / "checkpoint.pt.part", "PK");
  }
  SECTION("a row that lacks only its line end") {
    fs::resize_file(again / "results.csv", fs::file_size(again / "results.csv") - 1);
  }
  SECTION("part of a plot") { cut_after(again / "curves.gp", 3); }

  require_resumes(place, kShortSweep);
  REQUIRE(read_rows(again / "costs.csv").size() == 2);
  REQUIRE_FALSE(fs::exists(again / "checkpoint.pt.part"));
}

TEST_CASE("A search resumes, and finished runs keep their bytes", "[app][resume]") {
  ComparePlace place;
  const auto flags = kShortSweep + " --tune";
  place.results(flags);
  const auto again = place.folder / "again";
  fs::copy(place.out, again);
  require_resumes(place, flags);
  REQUIRE(read_file(again / "results.csv") == read_file(place.out / "results.csv"));

  cut_after(again / "trials.csv", 4, 5);
  cut_after(again / "results.csv", 1);
  require_resumes(place, flags);
}

TEST_CASE("A run that is stopped carries on from its checkpoint", "[app][resume]") {
  const int signal = GENERATE(SIGKILL, SIGINT, SIGTERM);
  CAPTURE(signal);
  ComparePlace place;
  const std::string flags =
      "--data tiny --methods fg --widths 3 --populations 2 --lrs 0.01 --batch-size 2 --epochs 300 "
      "--optimizer adam --schedule cosine --diagnose --diagnose-samples 10";
  place.results(flags);
  const int status = signal_when_there(place.command(flags + " --checkpoint-seconds 0 --out again"),
                                       place.folder.path(), "again/checkpoint.pt", signal);
  REQUIRE(WIFSIGNALED(status));
  REQUIRE(WTERMSIG(status) == signal);
  REQUIRE_THAT(place.output(flags + " --resume --out again"), ContainsSubstring("from step"));
  require_resumes(place, flags);
}

TEST_CASE("A full disk is an error that leaves whole rows", "[app][resume]") {
  ComparePlace place;
  place.results(kShortSweep);
  const bool checkpoints = GENERATE(false, true);
  apps::ProcessResult result;
  // Room for the first curve, but not for the second, nor for a checkpoint. The OpenMP runtime
  // needs 1,024 bytes to start.
  with_file_size_limit(1100, [&] {
    result =
        place.run(kShortSweep + " --out again --checkpoint-seconds " + (checkpoints ? "0" : "60"));
  });
  REQUIRE_FALSE(result.succeeded);
  REQUIRE_THAT(result.output, ContainsSubstring("error: cannot write") &&
                                  ContainsSubstring(checkpoints ? "checkpoint.pt" : "curves.csv"));
  REQUIRE(read_rows(place.folder / "again/results.csv").size() == (checkpoints ? 0 : 1));
  REQUIRE(read_rows(place.folder / "again/curves.csv").size() == (checkpoints ? 0 : 27));
  require_resumes(place, kShortSweep);
}

TEST_CASE("Resuming is refused with the reason, and changes nothing", "[app][resume]") {
  ComparePlace place;
  place.results(kShortSweep + " --threads 1");
  const auto before = read_file(place.out / "results.csv");
  const std::string flags = "--config out1/settings.toml --resume --out out1";
  place.require_refused(flags + " --widths 3,4", "--widths was [3], but is now [3, 4]");
  place.require_refused(flags + " --threads 2", "--threads was 1");
  place.require_refused(flags + " --tune", "--tune was false");
  {
    const apps::FolderLock lock(place.out);
    place.require_refused(flags, "in use by another process");
  }

  // Data may move, and the thread count need not be given again.
  fs::copy(place.folder / "tiny", place.folder / "moved");
  place.output(flags + " --data moved");
  place.output(kShortSweep + " --resume --out out1");
  write_file(place.folder / "tiny/t10k-labels-idx1-ubyte", idx_bytes({2}, std::string{2, 1}));
  place.require_refused(flags, "the data is not what it was");

  fs::remove(place.out / "settings.toml");
  place.require_refused(kShortSweep + " --resume --out out1", "already holds results.csv");
  REQUIRE(read_file(place.out / "results.csv") == before);
}

TEST_CASE("A folder from release 0.1 resumes, and its settings run again", "[app][resume]") {
  ComparePlace place;
  const fs::path released = FWDGRAD_TESTS "/released/0.1.0/early_sweep";
  const auto require_released_results = [&](const fs::path& folder) {
    auto rows = timeless_rows(folder / "results.csv");
    const auto expected = timeless_rows(released / "results.csv");
    REQUIRE(rows.size() == expected.size());
    for (size_t i = 0; i < rows.size(); ++i) {
      // Another processor may round otherwise.
      for (const auto* column : {"train_loss", "test_accuracy"}) {
        if (const auto& value = expected[i].at(column); !value.empty()) {
          REQUIRE_THAT(std::stod(rows[i].at(column)), WithinAbs(std::stod(value), 2e-4));
          rows[i][column] = value;
        }
      }
    }
    REQUIRE(rows == expected);
    REQUIRE(read_rows(folder / "curves.csv").size() == read_rows(released / "curves.csv").size());
  };

  const auto old = place.folder / "old";
  fs::copy(released, old);
  const std::string flags =
      "--methods bp,fg --widths 3 --populations 2 --lrs 0.001,1000 --max-steps 3 --resume --out "
      "old";
  place.output(flags);
  REQUIRE(read_file(old / "results.csv") == read_file(released / "results.csv"));
  cut_after(old / "results.csv", 2, 20);
  place.output(flags);
  require_released_results(old);
  place.require_refused(flags + " --depth 2", "--depth was 1");
  place.require_refused(flags + " --data tiny", "--data was the default");

  place.results("--config old/settings.toml");
  require_released_results(place.out);
}

}  // namespace fwdgrad::testing
