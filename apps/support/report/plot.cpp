#include "apps/support/report/plot.h"

#include <fmt/format.h>

#include <stdexcept>
#include <system_error>

#include "apps/support/report/file_contents.h"
#include "apps/support/report/gnuplot_script.h"
#include "apps/support/report/output_file.h"
#include "apps/support/report/process.h"

namespace fwdgrad::apps {
namespace {

std::string gnuplot() {
  std::error_code ignored;
  return std::filesystem::exists(FWDGRAD_GNUPLOT, ignored) ? FWDGRAD_GNUPLOT : "gnuplot";
}

/// gnuplot reports success even if it could not write all of a picture.
void require_ending(const std::filesystem::path& picture, std::string_view ending) {
  if (read_bytes(picture).rfind(ending) == std::string::npos) {
    throw std::runtime_error(
        fmt::format("gnuplot could not finish {:?}. Is the disk full?", picture.string()));
  }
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
    require_ending(folder / (name + ".png"), "IEND\xAE\x42\x60\x82");
    require_ending(folder / (name + ".svg"), "</svg>");
  }
}

}  // namespace fwdgrad::apps
