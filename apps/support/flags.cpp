#include "apps/support/flags.h"

#include <spdlog/spdlog.h>

#include <charconv>
#include <iterator>
#include <memory>
#include <optional>
#include <string_view>

#include "apps/support/toml_text.h"

namespace fwdgrad::apps {
namespace {

template <typename Number>
std::optional<Number> parse(std::string_view text) {
  Number value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  const bool whole = error == std::errc{} && end == text.data() + text.size();
  return whole ? std::optional(value) : std::nullopt;
}

/// Hands CLI11 the settings of a TOML file, in place of its own looser reading of one.
class SettingsFormat : public CLI::ConfigTOML {
 public:
  std::vector<CLI::ConfigItem> from_config(std::istream& input) const override {
    std::string text(kMaxBytes + 1, '\0');
    text.resize(input.read(text.data(), std::ssize(text)).gcount());
    if (text.size() > kMaxBytes || text.find('\0') != std::string::npos) {
      throw CLI::ConfigError("--config: the file must be UTF-8 text of at most 1 MiB");
    }
    std::vector<CLI::ConfigItem> settings;
    try {
      for (auto& [key, values] : parse_settings(text)) {
        // CLI11 would take an empty string to turn a switch on.
        if (values.front().empty()) {
          throw std::runtime_error(fmt::format("{:?} is empty", key));
        }
        // The version goes first, since it explains any key that is unknown.
        auto& item = *settings.emplace(key == "format-version" ? settings.begin() : settings.end());
        item.name = std::move(key);
        item.inputs = std::move(values);
      }
    } catch (const std::runtime_error& error) {
      throw CLI::ConfigError(fmt::format("--config: {}", error.what()));
    }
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

void warn_of_unused(const CLI::App& app, std::initializer_list<FlagUse> uses) {
  for (const auto& use : uses) {
    const auto* option = app.get_option(use.flag);
    // A settings file that an app wrote has every key, so there only a changed value counts.
    const bool typed = std::ranges::find(app.parse_order(), option) != app.parse_order().end();
    if (!use.applies && (typed || use.changed)) {
      spdlog::warn("{} has no effect {}", use.flag, use.reason);
    }
  }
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
