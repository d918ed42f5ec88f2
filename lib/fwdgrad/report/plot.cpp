#include "fwdgrad/report/plot.h"

#include <fmt/format.h>

#include <stdexcept>
#include <system_error>

#include "fwdgrad/report/gnuplot_script.h"
#include "fwdgrad/report/output_file.h"
#include "fwdgrad/report/process.h"

namespace fwdgrad::detail {
namespace {

std::string gnuplot() {
  std::error_code ignored;
  return std::filesystem::exists(FWDGRAD_GNUPLOT, ignored) ? FWDGRAD_GNUPLOT : "gnuplot";
}

}  // namespace

bool can_plot() {
  try {
    return run_process({gnuplot(), "--version"}, ".").succeeded;
  } catch (const std::system_error&) {
    return false;
  }
}

void save_figure(const Figure& figure, const std::filesystem::path& folder,
                 const std::string& name) {
  const auto script = name + ".gp";
  OutputFile(folder / script).append(gnuplot_script(figure, name));
  if (can_plot()) {
    const auto result = run_process({gnuplot(), "--default-settings", "./" + script}, folder);
    if (!result.succeeded) {
      throw std::runtime_error(
          fmt::format("gnuplot failed on {:?}: {:?}", (folder / script).string(), result.output));
    }
  }
}

}  // namespace fwdgrad::detail
