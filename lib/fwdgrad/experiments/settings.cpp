#include "fwdgrad/experiments/settings.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>

namespace fwdgrad::detail {
namespace {

using namespace std::string_view_literals;

constexpr std::array kMethods = {"bp"sv, "fg"sv, "es"sv};
constexpr std::array kOptimizers = {"sgd"sv, "momentum"sv, "adam"sv};
constexpr std::array kDistributions = {"gaussian"sv, "rademacher"sv, "sphere"sv, "orthogonal"sv};
constexpr std::array kBackends = {"auto"sv, "fused"sv, "torch"sv};

}  // namespace

int64_t Protocol::steps(int64_t examples) const {
  const int64_t all = epochs * ((examples + batch_size - 1) / batch_size);
  return max_steps > 0 ? std::min(all, max_steps) : all;
}

std::string Run::series_label() const {
  std::string name(name_of(method));
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::toupper(c); });
  return method == Method::kBackprop ? name : fmt::format("{}, S = {}", name, population);
}

Grid Grid::paper() {
  return {
      .widths = {20, 50, 100, 200, 500, 1000}, .learning_rates = {0.01, 0.05, 0.1}, .repeats = 3};
}

std::vector<Run> Grid::runs() const {
  const std::vector<int64_t> none{0};
  std::vector<Run> result;
  for (int64_t repeat = 0; repeat < repeats; ++repeat) {
    for (const auto width : widths) {
      for (const auto rate : learning_rates) {
        for (const auto method : methods) {
          for (const auto population : method == Method::kBackprop ? none : populations) {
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

std::span<const std::string_view> names(Method /*tag*/) { return kMethods; }
std::span<const std::string_view> names(OptimizerKind /*tag*/) { return kOptimizers; }
std::span<const std::string_view> names(Distribution /*tag*/) { return kDistributions; }
std::span<const std::string_view> names(Backend /*tag*/) { return kBackends; }

}  // namespace fwdgrad::detail
