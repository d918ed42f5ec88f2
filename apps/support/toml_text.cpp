#include "apps/support/toml_text.h"

// Without this, toml++ writes 0.1 with seventeen digits.
#define TOML_FLOAT_CHARCONV 1
#include <toml++/toml.h>

#include <map>
#include <regex>
#include <sstream>
#include <stdexcept>
#include <utility>

#include "apps/support/byte_order_mark.h"

namespace fwdgrad::apps {
namespace {

/// Gives each high byte a character of its own, so that any bytes become UTF-8.
std::string escape_bytes(std::string_view bytes) {
  std::string text;
  for (const char byte : bytes) {
    if ((byte & 0x80) == 0) {
      text += byte;
    } else {
      text += {'\xEF', (byte & 0x40) == 0 ? '\x9E' : '\x9F', static_cast<char>(byte & 0xBF)};
    }
  }
  return text;
}

std::string unescape_bytes(std::string_view text) {
  std::string bytes;
  while (!text.empty()) {
    const bool escaped = text.starts_with("\xEF\x9E") || text.starts_with("\xEF\x9F");
    bytes += escaped ? static_cast<char>(text.at(2) | (text[1] == '\x9F' ? 0x40 : 0)) : text[0];
    text.remove_prefix(escaped ? 3 : 1);
  }
  return bytes;
}

/// Release 0.1 wrote large seeds and the bytes of paths as they were, which TOML does not allow.
std::string as_strict_toml(std::string_view text) {
  static const std::regex line_end("\r\n?");
  static const std::regex large_seed(R"((^|\n)seed = (\d{19,20})(?!\d))");
  text = without_byte_order_mark(text);
  return std::regex_replace(std::regex_replace(escape_bytes(text), line_end, "\n"), large_seed,
                            "$1seed = \"$2\"");
}

[[noreturn]] void refuse_setting(const toml::source_region& place, std::string_view cause) {
  throw std::runtime_error(fmt::format("line {}: {}", place.begin.line, cause));
}

std::string flag_text(std::string_view key, const toml::node& node) {
  switch (node.type()) {
    case toml::node_type::string:
      return unescape_bytes(node.ref<std::string>());
    case toml::node_type::integer:
      return fmt::to_string(node.ref<int64_t>());
    case toml::node_type::floating_point:
      return fmt::to_string(node.ref<double>());
    case toml::node_type::boolean:
      return fmt::to_string(node.ref<bool>());
    case toml::node_type::table:
      refuse_setting(node.source(),
                     fmt::format("{:?} is a table, but settings stand outside any table", key));
    default:
      refuse_setting(node.source(),
                     fmt::format("{:?} must be a number, a string, true or false, or "
                                 "an array of one or more of those",
                                 key));
  }
}

template <typename Value>
std::string formatted_value(Value value, toml::format_flags flags = {}) {
  std::ostringstream text;
  text << toml::toml_formatter(toml::value<Value>(std::move(value)), flags);
  return text.str();
}

}  // namespace

std::vector<TomlSetting> parse_settings(std::string_view text) {
  toml::table table;
  try {
    table = toml::parse(as_strict_toml(text));
  } catch (const toml::parse_error& error) {
    refuse_setting(
        error.source(),
        fmt::format("{}. Settings are TOML, such as optimizer = \"adam\" or lrs = [0.01, "
                    "0.1]",
                    error.description()));
  }
  std::map<toml::source_index, TomlSetting> by_line;
  for (const auto& [key, node] : table) {
    auto& setting = by_line[key.source().begin.line];
    setting.key = unescape_bytes(key);
    if (const auto* array = node.as_array(); array != nullptr && !array->empty()) {
      for (const auto& element : *array) {
        setting.values.push_back(flag_text(setting.key, element));
      }
    } else {
      setting.values.push_back(flag_text(setting.key, node));
    }
  }
  const auto settings = std::views::values(by_line);
  return {settings.begin(), settings.end()};
}

std::string toml_value(std::string_view text) {
  const auto plain = formatted_value(std::string(text), toml::format_flags::allow_unicode_strings);
  const bool survives = parse_settings("key = " + plain).front().values.front() == text;
  return survives ? plain : formatted_value(escape_bytes(text));
}

std::string toml_value(double number) { return formatted_value(number); }

std::string toml_value(uint64_t number) {
  return std::in_range<int64_t>(number) ? formatted_value(static_cast<int64_t>(number))
                                        : formatted_value(fmt::to_string(number));
}

}  // namespace fwdgrad::apps
