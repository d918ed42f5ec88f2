#include "apps/support/training/settings.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

namespace fwdgrad::apps {
namespace {

using namespace std::string_view_literals;

constexpr std::array kDistributions = {"gaussian"sv, "rademacher"sv, "sphere"sv, "orthogonal"sv};
constexpr std::array kBackends = {"auto"sv, "fused"sv, "torch"sv, "simulated"sv};
constexpr std::array kSchedules = {"constant"sv, "cosine"sv};
constexpr std::array kExchanges = {"sums"sv, "slopes"sv};

}  // namespace

int64_t Protocol::steps(int64_t examples) const {
  const int64_t all = epochs * ((examples + batch_size - 1) / batch_size);
  return max_steps > 0 ? std::min(all, max_steps) : all;
}

double Protocol::rate_factor(int64_t done, int64_t all) const {
  const double share = static_cast<double>(done) / static_cast<double>(all);
  return schedule == Schedule::kCosine ? (1 + std::cos(std::numbers::pi * share)) / 2 : 1;
}

std::string Run::series_label(Backend backend) const {
  const auto label = traits(method).label;
  const char* mark = backend == Backend::kSimulated ? " (simulated)" : "";
  return population == 0 ? std::string(label)
                         : fmt::format("{}{}, S = {}", label, mark, population);
}

std::vector<Run> Grid::runs() const {
  const std::vector<int64_t> none{0};
  std::vector<Run> result;
  for (int64_t repeat = 0; repeat < repeats; ++repeat) {
    for (const auto width : widths) {
      for (const auto rate : learning_rates) {
        for (const auto method : methods) {
          for (const auto population : traits(method).has_population ? populations : none) {
            result.push_back({.method = method,
                              .population = population,
                              .width = width,
                              .learning_rate = rate,
                              .repeat = repeat});
          }
        }
      }
    }
  }
  return result;
}

std::span<const std::string_view> names(Distribution /*tag*/) { return kDistributions; }
std::span<const std::string_view> names(Backend /*tag*/) { return kBackends; }
std::span<const std::string_view> names(Schedule /*tag*/) { return kSchedules; }
std::span<const std::string_view> names(Exchange /*tag*/) { return kExchanges; }

}  // namespace fwdgrad::apps
