#include "apps/mnist_compare/settings_file.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <stdexcept>
#include <vector>

#include "apps/mnist_compare/experiments/sweep_folder.h"
#include "apps/support/toml_text.h"
#include "fwdgrad/version.h"

namespace fwdgrad::apps {
namespace {

struct Setting {
  std::string_view key;
  /// As TOML, or empty if it is left out.
  std::string value;
};

std::string path_setting(const std::string& path) {
  return path.empty() ? "" : std::filesystem::absolute(path).string();
}

/// The same keys, whatever the arguments.
std::vector<Setting> settings_of(const CompareArguments& arguments) {
  const auto& grid = arguments.grid;
  const auto& protocol = arguments.protocol;
  std::vector<Setting> settings;
  const auto add = [&](std::string_view key, const auto& value, bool recorded = true) {
    settings.push_back({.key = key, .value = recorded ? toml_value(value) : ""});
  };
  const bool own_model = protocol.model_is_file();
  add("format-version", kSweepFormatVersion);
  add("methods", method_names(grid));
  add("model", own_model ? path_setting(protocol.model) : protocol.model);
  add("depth", protocol.depth, !own_model);
  add("widths", grid.widths, !own_model);
  add("populations", grid.populations);
  add("lrs", grid.learning_rates);
  add("tune", arguments.tune);
  add("diagnose", arguments.diagnose);
  add("diagnose-samples", arguments.diagnose_samples);
  add("repeats", grid.repeats);
  add("epochs", protocol.epochs);
  add("batch-size", protocol.batch_size);
  add("max-steps", protocol.max_steps);
  add("sigma", protocol.sigma);
  add("optimizer", name_of(protocol.optimizer));
  add("schedule", name_of(protocol.schedule));
  add("beta", protocol.beta);
  add("guess-beta", protocol.guess_beta);
  add("rank", protocol.rank);
  add("damping", protocol.damping);
  add("distribution", name_of(protocol.distribution));
  add("seed", protocol.seed);
  add("backend", name_of(protocol.backend));
  add("device", arguments.hardware.device);
  add("threads", arguments.hardware.threads);
  add("save-models", arguments.save_models);
  add("data", path_setting(arguments.data), !arguments.data.empty());
  add("data-checksum", arguments.data_checksum, !arguments.data_checksum.empty());
  add("model-checksum", arguments.model_checksum, !arguments.model_checksum.empty());
  return settings;
}

std::string difference(const Setting& before, const Setting& now) {
  if (now.key == "data-checksum") {
    return "the data is not what it was started on";
  }
  if (now.key == "model-checksum") {
    return "the model's file is not what it was started on";
  }
  const auto shown = [](const Setting& setting) {
    return setting.value.empty() ? "the default" : setting.value;
  };
  return fmt::format("--{} was {}, but is now {}", now.key, shown(before), shown(now));
}

}  // namespace

std::string settings_text(const CompareArguments& arguments) {
  std::string text = fmt::format(
      "# Written by fwdgrad {}. To run it again: mnist_compare --config settings.toml\n", kVersion);
  for (const auto& [key, value] : settings_of(arguments)) {
    text += value.empty() ? "" : fmt::format("{} = {}\n", key, value);
  }
  return text;
}

std::optional<CompareArguments> settings_to_resume(const CompareArguments& arguments) {
  const auto path = arguments.resume ? SweepFolder::settings_in(arguments.out) : std::nullopt;
  if (!path) {
    return std::nullopt;
  }
  try {
    const auto file = std::filesystem::absolute(*path);
    const std::array words = {"mnist_compare", "--config", file.c_str()};
    CLI::App app;
    return parse_arguments(app, words.size(), words.data());
  } catch (const CLI::ParseError& error) {
    throw std::runtime_error(
        fmt::format("cannot resume from {:?}: {}", path->string(), error.what()));
  }
}

void require_same_settings(const CompareArguments& stored, const CompareArguments& arguments) {
  // Where there is a checksum, it stands in for the path. Release 0.1 recorded none.
  auto current = arguments;
  if (stored.data_checksum.empty()) {
    current.data_checksum.clear();
    std::error_code ignored;
    if (std::filesystem::equivalent(stored.data, current.data, ignored)) {
      current.data = stored.data;
    }
  } else {
    current.data = stored.data;
  }
  if (stored.protocol.model_is_file() && current.protocol.model_is_file()) {
    current.protocol.model = stored.protocol.model;
  }

  const auto before = settings_of(stored);
  const auto now = settings_of(current);
  const auto [was, is] = std::ranges::mismatch(before, now, {}, &Setting::value, &Setting::value);
  if (was != before.end()) {
    throw std::runtime_error(
        fmt::format("cannot resume {:?}: {}. Undo that, or choose another --out", arguments.out,
                    difference(*was, *is)));
  }
}

void require_same_settings(Communicator& ranks, CompareArguments arguments) {
  arguments.data.clear();
  if (arguments.protocol.model_is_file()) {
    arguments.protocol.model = "/file";
  }
  auto settings = settings_of(arguments);
  settings.emplace_back("exchange", std::string(name_of(arguments.exchange)));
  for (const auto& [key, value] : settings) {
    if (const auto first = ranks.broadcast(value); first != value) {
      throw std::runtime_error(
          fmt::format("its {} is {}, but rank 0's is {}. Give every rank the same flags and files, "
                      "or set FWDGRAD_NO_MPI=1 for processes that each work alone",
                      key, value, first));
    }
  }
}

}  // namespace fwdgrad::apps
