// Settings as TOML. Two kinds of value have no form in it: a whole number past 2^63 is written as
// a string, and the high bytes of a path that is not UTF-8 as the characters U+F780 to U+F7FF.
#pragma once

#include <fmt/ranges.h>

#include <concepts>
#include <cstdint>
#include <ranges>
#include <string>
#include <string_view>
#include <vector>

namespace fwdgrad::apps {

struct TomlSetting {
  std::string key;
  /// One value, or an array's, as they would be typed after a flag.
  std::vector<std::string> values;
};

/// Returns the settings in the order of their lines. Throws, with the line and the cause, unless
/// `text` is TOML with no tables. Lines may have any ends, and there may be a byte-order mark.
std::vector<TomlSetting> parse_settings(std::string_view text);

std::string toml_value(std::string_view text);
std::string toml_value(double number);
std::string toml_value(uint64_t number);

/// No setting is negative.
template <std::signed_integral Whole>
std::string toml_value(Whole number) {
  return toml_value(static_cast<uint64_t>(number));
}

std::string toml_value(std::same_as<bool> auto truth) { return truth ? "true" : "false"; }

template <std::ranges::range List>
  requires(!std::convertible_to<List, std::string_view>)
std::string toml_value(const List& list) {
  std::vector<std::string> values;
  for (const auto& value : list) {
    values.push_back(toml_value(value));
  }
  return fmt::format("[{}]", fmt::join(values, ", "));
}

std::string toml_line(std::string_view key, const auto& value) {
  return fmt::format("{} = {}\n", key, toml_value(value));
}

}  // namespace fwdgrad::apps
