// The output of an app that checks claims: its folder, its settings and its verdict.
#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "apps/support/report/claims.h"

namespace fwdgrad::apps {

struct FolderPlan {
  /// What to type, before `--config`, to run it again.
  std::string command;
  int format_version = 1;
  /// Lines of TOML.
  std::string settings;
  /// The names of the files to come: whole for tables, and without an extension for plots.
  std::vector<std::string> tables;
  std::vector<std::string> plots;
};

/// Creates `folder` and writes settings.toml. Throws first if that, or any file to come, is there.
void start_claims_folder(const std::filesystem::path& folder, const FolderPlan& plan);

/// Prints the claims between two texts, and writes the same to claims.txt. Then throws unless all
/// hold.
void report_claims(const std::filesystem::path& folder, std::string_view before,
                   std::span<const Claim> claims, Basis basis, std::string_view after = "");

}  // namespace fwdgrad::apps
