// Flags with the rules that all apps share.
#pragma once

#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <string>

#include "apps/support/training/settings.h"

namespace fwdgrad::apps {

/// A whole number from `low` to `high`, in decimal even if it starts with zeros.
CLI::Validator whole_number(uint64_t low, uint64_t high);

/// A finite number above 0 and at most `high`.
CLI::Validator positive_number(double high);

/// A number from 0 to `high`.
CLI::Validator number_from_zero(double high);

CLI::Validator not_empty();

/// One of `words`, in either case. It becomes its place in the list.
CLI::Validator one_of(std::span<const std::string_view> words);

template <typename Enum>
CLI::Validator one_of() {
  return one_of(names(Enum{}));
}

/// Adds a flag whose default, shown in the help, is `value` as it is now.
template <typename Value>
CLI::Option* add_number(CLI::App& app, const char* flag, Value& value, const CLI::Validator& rule,
                        const char* help) {
  return app.add_option(flag, value, help)->transform(rule)->default_str(fmt::to_string(value));
}

template <typename Enum>
CLI::Option* add_choice(CLI::App& app, const char* flag, Enum& value,
                        std::span<const std::string_view> words, const char* help) {
  const auto rule = one_of(words);
  return app.add_option(flag, value, help)
      ->transform(CLI::Validator(rule).description(""))
      ->type_name(rule.get_description())
      ->default_str(std::string(words[static_cast<size_t>(value)]));
}

template <typename Enum>
CLI::Option* add_choice(CLI::App& app, const char* flag, Enum& value, const char* help) {
  return add_choice(app, flag, value, names(value), help);
}

struct FlagUse {
  const char* flag;
  bool applies;
  /// Follows "has no effect".
  std::string_view reason;
  /// Whether its value is not the default, as when a settings file has changed it.
  bool changed = false;
};

/// Logs a warning for each flag that was given but does not apply. It is not an error, since a
/// script may give the same flags to every method.
void warn_of_unused(const CLI::App& app, std::initializer_list<FlagUse> uses);

/// Adds `--config FILE`. It refuses unknown keys, and a `format-version` past `newest_format`.
void add_config_flag(CLI::App& app, int newest_format);

}  // namespace fwdgrad::apps
