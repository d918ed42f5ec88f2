#include "apps/support/app.h"

#include <fcntl.h>
#include <fmt/chrono.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <iostream>
#include <string_view>
#include <system_error>

#include "apps/support/memory.h"
#include "apps/support/report/plot.h"
#include "fwdgrad/version.h"

namespace fwdgrad::apps {
namespace {

/// LibTorch's errors carry a stack trace after their first line.
void report(const char* name, std::string_view message) {
  std::cerr << fmt::format("{}: error: {}\n", name, message.substr(0, message.find('\n')));
}

/// The next file to be opened would take the number of a closed stream, and get its text. The
/// stand-in is opened for reading, so that a write to it still fails.
void occupy_closed_streams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0 && open("/dev/null", O_RDONLY) < 0) {
      throw std::system_error(errno, std::generic_category(), "cannot open /dev/null");
    }
  }
}

void finish_output() {
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) {
    throw std::runtime_error("cannot write to standard output. Is it closed, or is the disk full?");
  }
}

/// CLI11 says of an unknown key only that "INI was not able to parse" it.
std::string cause_of(const CLI::ParseError& error) {
  const std::string unknown_key = CLI::ConfigError::Extras("").what();
  const std::string message = error.what();
  return message.starts_with(unknown_key)
             ? fmt::format("--config: {:?} is not a setting", message.substr(unknown_key.size()))
             : message;
}

}  // namespace

int run_app(const char* name, const char* description, const std::function<void(CLI::App&)>& body) {
  CLI::App app(description, name);
  // Past a limit on file sizes, a write should fail as on a full disk, and not end the program.
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    occupy_closed_streams();
    spdlog::set_default_logger(spdlog::stderr_color_mt(name));
    spdlog::set_pattern("%T %^%l%$: %v");
    app.set_version_flag("--version", fmt::format("{} (fwdgrad) {}", name, kVersion));
    try {
      body(app);
    } catch (const CLI::Success& request) {
      app.exit(request);
    }
    finish_output();
    return 0;
  } catch (const CLI::ParseError& error) {
    report(name, cause_of(error));
    return 2;
  } catch (const std::exception& error) {
    report(name, is_out_of_memory(error) ? "there is not enough memory for a job of this size"
                                         : error.what());
  }
  return 1;
}

std::filesystem::path bundled_mnist() {
  const auto program = std::filesystem::read_symlink("/proc/self/exe");
  return program.parent_path().parent_path() / "share/fwdgrad/mnist";
}

std::filesystem::path output_folder(const std::string& chosen, const char* stem) {
  if (!chosen.empty()) {
    return chosen;
  }
  const auto now = std::chrono::floor<std::chrono::seconds>(std::chrono::system_clock::now());
  const auto name = fmt::format("results/{}-{:%Y%m%d-%H%M%S}", stem, now);
  std::filesystem::path folder = name;
  for (int copy = 2; std::filesystem::exists(folder); ++copy) {
    folder = fmt::format("{}-{}", name, copy);
  }
  return folder;
}

void warn_if_no_gnuplot() {
  if (!can_plot()) {
    spdlog::warn("gnuplot was not found, so the plots are left as .gp scripts");
  }
}

}  // namespace fwdgrad::apps
