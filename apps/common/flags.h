// Flags with the rules that all apps share.
#pragma once

#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdint>
#include <string>

#include "fwdgrad/experiments/settings.h"

namespace fwdgrad::apps {

/// A whole number from `low` to `high`, in decimal even if it starts with zeros.
CLI::Validator whole_number(uint64_t low, uint64_t high);

/// A finite number above 0 and at most `high`.
CLI::Validator positive_number(double high);

/// `auto`, `cpu`, `cuda` or `cuda:N`.
CLI::Validator device_name();

/// One of the words for `Enum`, in either case.
template <typename Enum>
CLI::Validator one_of() {
  const auto words = detail::names(Enum{});
  const auto convert = [words](std::string& text) -> std::string {
    const auto found = std::ranges::find(words, CLI::ignore_case(text));
    if (found == words.end()) {
      return fmt::format("must be one of {}, but is {:?}", fmt::join(words, ", "), text);
    }
    text = std::to_string(found - words.begin());
    return {};
  };
  return {convert, fmt::format("{}", fmt::join(words, "|"))};
}

/// Adds `--config FILE`. It refuses unknown keys, and a `format-version` past `newest_format`.
void add_config_flag(CLI::App& app, int newest_format);

}  // namespace fwdgrad::apps
