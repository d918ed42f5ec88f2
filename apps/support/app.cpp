#include "apps/support/app.h"

#include <fmt/chrono.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <string_view>

#include "apps/support/report/plot.h"
#include "fwdgrad/version.h"

namespace fwdgrad::apps {
namespace {

/// LibTorch's errors carry a stack trace after their first line.
void report(const char* name, std::string_view message) {
  fmt::print(stderr, "{}: error: {}\n", name, message.substr(0, message.find('\n')));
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
    spdlog::set_default_logger(spdlog::stderr_color_mt(name));
    spdlog::set_pattern("%T %^%l%$: %v");
    app.set_version_flag("--version", fmt::format("{} (fwdgrad) {}", name, kVersion));
    body(app);
    return 0;
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    report(name, cause_of(error));
    return 2;
  } catch (const std::exception& error) {
    report(name, error.what());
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
