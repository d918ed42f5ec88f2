#include "apps/support/flags.h"

#include <charconv>
#include <iterator>
#include <memory>
#include <optional>
#include <sstream>
#include <string_view>

namespace fwdgrad::apps {
namespace {

template <typename Number>
std::optional<Number> parse(std::string_view text) {
  Number value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  const bool whole = error == std::errc{} && end == text.data() + text.size();
  return whole ? std::optional(value) : std::nullopt;
}

/// CLI11's TOML, after the byte-order mark that Windows editors write, and with any line ends.
class SettingsFormat : public CLI::ConfigTOML {
 public:
  std::vector<CLI::ConfigItem> from_config(std::istream& input) const override {
    std::string text(kMaxBytes + 1, '\0');
    text.resize(input.read(text.data(), std::ssize(text)).gcount());
    if (text.size() > kMaxBytes || text.find('\0') != std::string::npos) {
      throw CLI::ConfigError("--config: the file must be UTF-8 text of at most 1 MiB");
    }
    std::ranges::replace(text, '\r', '\n');
    std::istringstream rest(text.starts_with("\xEF\xBB\xBF") ? text.substr(3) : text);
    auto settings = CLI::ConfigTOML::from_config(rest);
    if (settings.empty()) {
      throw CLI::ConfigError("--config: the file holds no settings");
    }
    return settings;
  }

 private:
  static constexpr size_t kMaxBytes = 1 << 20;
};

}  // namespace

CLI::Validator whole_number(uint64_t low, uint64_t high) {
  const auto convert = [=](std::string& text) -> std::string {
    const auto value = parse<uint64_t>(text);
    if (!value || *value < low || *value > high) {
      return fmt::format("must be a whole number from {} to {}, but is {:?}", low, high, text);
    }
    text = std::to_string(*value);
    return {};
  };
  return {convert, ""};
}

CLI::Validator positive_number(double high) {
  const auto check = [=](const std::string& text) -> std::string {
    const auto value = parse<double>(text);
    if (value && *value > 0 && *value <= high) {
      return {};
    }
    return fmt::format("must be a number above 0 and at most {:g}, but is {:?}", high, text);
  };
  return {check, ""};
}

CLI::Validator number_from_zero(double high) {
  const auto check = [=](const std::string& text) -> std::string {
    const auto value = parse<double>(text);
    if (value && *value >= 0 && *value <= high) {
      return {};
    }
    return fmt::format("must be a number from 0 to {:g}, but is {:?}", high, text);
  };
  return {check, ""};
}

CLI::Validator not_empty() {
  return {[](const std::string& text) { return text.empty() ? "is empty" : ""; }, ""};
}

CLI::Validator one_of(std::span<const std::string_view> words) {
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

std::string toml_string(std::string_view text) {
  std::string result = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\') {
      result += '\\';
    }
    const auto byte = static_cast<unsigned char>(c);
    result += byte < ' ' || byte == 0x7F ? fmt::format("\\u{:04X}", byte) : std::string(1, c);
  }
  return result + '"';
}

void add_config_flag(CLI::App& app, int newest_format) {
  app.config_formatter(std::make_shared<SettingsFormat>());
  app.set_config("--config", "", "Read settings, such as an earlier settings.toml. Flags win")
      ->type_name("FILE");
  app.allow_config_extras(CLI::config_extras_mode::error);
  const auto check = [=](const std::string& text) -> std::string {
    const auto version = parse<int>(text);
    if (version && *version >= 1 && *version <= newest_format) {
      return {};
    }
    throw CLI::ConfigError(
        fmt::format("--config: this fwdgrad reads settings up to format {}, but the file has {:?}",
                    newest_format, text));
  };
  app.add_option("--format-version")->check(check)->group("");
}

}  // namespace fwdgrad::apps
