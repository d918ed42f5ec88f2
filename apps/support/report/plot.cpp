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

void save_figure(std::span<const Figure> sections, const std::filesystem::path& folder,
                 const std::string& name) {
  const auto script = name + ".gp";
  const auto drafts = folder / (name + ".part");
  prepare_output_folder(drafts, {});
  replace_file(drafts / script, gnuplot_script(sections, name));
  std::vector files{script};
  if (can_plot()) {
    const auto result = run_process({gnuplot(), "--default-settings", "./" + script}, drafts);
    if (!result.succeeded) {
      throw std::runtime_error(
          fmt::format("gnuplot failed on {:?}: {:?}", (drafts / script).string(), result.output));
    }
    require_ending(drafts / (name + ".png"), "IEND\xAE\x42\x60\x82");
    require_ending(drafts / (name + ".svg"), "</svg>");
    files.insert(files.end(), {name + ".png", name + ".svg"});
  }
  for (const auto& file : files) {
    std::filesystem::rename(drafts / file, folder / file);
  }
  std::error_code not_empty;
  std::filesystem::remove(drafts, not_empty);
}

}  // namespace fwdgrad::apps
