#include "apps/support/claims_folder.h"

#include <fmt/format.h>

#include <iostream>

#include "apps/support/app.h"
#include "apps/support/report/output_file.h"
#include "fwdgrad/version.h"

namespace fwdgrad::apps {

void start_claims_folder(const std::filesystem::path& folder, const FolderPlan& plan) {
  std::vector<std::string> files{"settings.toml", "claims.txt"};
  files.insert(files.end(), plan.tables.begin(), plan.tables.end());
  for (const auto& plot : plan.plots) {
    for (const char* extension : {".gp", ".png", ".svg"}) {
      files.push_back(plot + extension);
    }
  }
  prepare_output_folder(folder, std::vector<std::string_view>(files.begin(), files.end()));
  OutputFile(folder / "settings.toml")
      .append(fmt::format("# Written by fwdgrad {}. To run it again: {} --config settings.toml\n"
                          "format-version = {}\n{}",
                          kVersion, plan.command, plan.format_version, plan.settings));
  warn_if_no_gnuplot();
}

void report_claims(const std::filesystem::path& folder, std::string_view before,
                   std::span<const Claim> claims, Basis basis, std::string_view after) {
  const auto report = fmt::format("{}{}{}", before, format_claims(claims, basis), after);
  std::cout << '\n' << report << std::flush;
  OutputFile(folder / "claims.txt").append(report);
  require_all_hold(claims);
}

}  // namespace fwdgrad::apps
