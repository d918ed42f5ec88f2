#include <fmt/ranges.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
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

void edit_lines(const fs::path& path, const std::function<void(Words&)>& edit) {
  auto lines = split(read_file(path), '\n');
  edit(lines);
  write_file(path, fmt::format("{}\n", fmt::join(lines, "\n")));
}

std::map<fs::path, std::string> files_in(const fs::path& folder) {
  std::map<fs::path, std::string> files;
  for (const auto& entry : fs::directory_iterator(folder)) {
    files[entry.path()] = read_file(entry.path());
  }
  return files;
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

TEST_CASE("A finished sweep that a spreadsheet has saved draws the same plots", "[app][resume]") {
  ComparePlace place;
  const auto flags = kShortSweep + " --tune --diagnose --diagnose-samples 10";
  place.results(flags);
  for (const auto* name : {"results.csv", "curves.csv", "accuracy.csv", "diagnosis.csv"}) {
    edit_lines(place.out / name, [](Words& lines) {
      std::reverse(lines.begin() + 1, lines.end());
      for (auto& line : lines) {
        line = fmt::format("\"{}\"\r", line.replace(line.find(','), 1, "\",\""));
      }
      lines.front().insert(0, "\xEF\xBB\xBF");
      lines.insert(lines.begin() + 2, ",,,\r");
    });
  }
  fs::resize_file(place.out / "curves.csv", fs::file_size(place.out / "curves.csv") - 2);
  auto before = files_in(place.out);
  place.output(flags + " --resume --out out1");
  for (const auto& [path, bytes] : files_in(place.out)) {
    CAPTURE(path);
    REQUIRE((path.extension() == ".png" || bytes == before[path]));
  }
}

TEST_CASE("A run whose row was deleted keeps its curve until it has a new one", "[app][resume]") {
  ComparePlace place;
  place.results(kShortSweep);
  const auto again = place.folder / "again";
  fs::copy(place.out, again);
  fs::remove(again / "results.csv");
  // An unreadable checkpoint stops the sweep after it has opened its files.
  write_file(again / "checkpoint.pt", "PK");
  REQUIRE_FALSE(place.run(kShortSweep + " --resume --out again").succeeded);
  REQUIRE(read_file(again / "curves.csv") == read_file(place.out / "curves.csv"));
  fs::remove(again / "checkpoint.pt");
  require_resumes(place, kShortSweep);
}

TEST_CASE("A folder that has lost or changed a finished run is refused, and kept",
          "[app][resume]") {
  ComparePlace place;
  place.results(kShortSweep);
  const auto results = place.out / "results.csv";
  const auto curves = place.out / "curves.csv";
  const auto replace_text = [](const fs::path& path, const std::string& from,
                               const std::string& to) {
    auto text = read_file(path);
    write_file(path, text.replace(text.find(from), from.size(), to));
  };
  std::string cause = "curves.csv\" lacks or repeats rows of the run bp,0,3,0.1,0";
  SECTION("no curves") { fs::remove(curves); }
  SECTION("a gap") {
    edit_lines(curves, [](Words& lines) { lines.erase(lines.begin() + 5); });
  }
  SECTION("a point twice") {
    edit_lines(curves, [](Words& lines) { lines.push_back(lines[5]); });
  }
  SECTION("a run twice") {
    edit_lines(results, [](Words& lines) { lines.push_back(lines[1]); });
    cause = "an earlier line has the same run";
  }
  SECTION("a note") {
    write_file(results, read_file(results) + "ES is best");
    cause = "line 4";
  }
  SECTION("semicolons") {
    edit_lines(results, [](Words& lines) { std::ranges::replace(lines[0], ',', ';'); });
    cause = "with commas";
  }
  SECTION("other rates") {
    replace_text(place.out / "settings.toml", "lrs = [0.1]", "lrs = [0.2]");
    cause = "a row that these settings do not give";
  }
  SECTION("other epochs") {
    replace_text(place.out / "settings.toml", "epochs = 9", "epochs = 10");
    cause = "has 27 steps, where these settings give 30";
  }
  const auto before = files_in(place.out);
  const auto result = place.run("--config out1/settings.toml --resume --out out1");
  REQUIRE_FALSE(result.succeeded);
  REQUIRE_THAT(result.output, ContainsSubstring(cause));
  const bool kept = files_in(place.out) == before;
  REQUIRE(kept);
}

TEST_CASE("A checkpoint with one wrong bit is refused", "[app][resume]") {
  const ComparePlace place;
  fs::copy(FWDGRAD_TESTS "/released/0.1.0/interrupted_sweep", place.folder / "old");
  auto bytes = read_file(place.folder / "old/checkpoint.pt");
  // The first record is a tensor, and starts at byte 64.
  bytes.at(64) ^= 1;
  write_file(place.folder / "old/checkpoint.pt", bytes);
  const auto result = place.run("--config old/settings.toml --resume --out old");
  REQUIRE_FALSE(result.succeeded);
  REQUIRE_THAT(result.output,
               ContainsSubstring("checkpoint.pt") && ContainsSubstring("\"data/0\" fails its CRC"));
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
