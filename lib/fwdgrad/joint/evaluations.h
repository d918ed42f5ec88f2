// What the joint methods count, and the numbers and randomness that they share.
#pragma once

#include <cstdint>
#include <limits>
#include <span>
#include <string_view>

#include "fwdgrad/core/objective.h"
#include "fwdgrad/runtime/archive.h"

namespace fwdgrad {
namespace optim {

struct Evaluations {
  /// Calls of the loss for its value alone.
  int64_t values = 0;
  /// Gradients, by whatever means.
  int64_t gradients = 0;
  /// Those of either kind that were not finite.
  int64_t failures = 0;

  bool operator==(const Evaluations&) const = default;
};

}  // namespace optim

namespace detail {

/// What any loss that is not finite counts as.
inline constexpr double kFailedLoss = std::numeric_limits<double>::infinity();

/// Returns the number in `loss`, or `kFailedLoss`. Throws unless it is a scalar.
double loss_number(const at::Tensor& loss);

/// How far a run has come. The seed and the iteration decide all of its randomness.
struct Tally {
  uint64_t seed = 0;
  int64_t iterations = 0;
  optim::Evaluations evaluations{};

  /// Evaluates `objective` without a graph, and counts that.
  double value_of(const Objective& objective);

  /// This iteration's one coin.
  [[nodiscard]] bool toss(double probability) const;
  /// This iteration's standard normals number `index`.
  void draw_normals(uint32_t index, std::span<float> out) const;
  /// This iteration's seed number `index`, for the user's own draws.
  [[nodiscard]] uint64_t seed_number(uint64_t index) const;

  void save(torch::serialize::OutputArchive& archive) const;
  void load(torch::serialize::InputArchive& archive);
};

/// Throws, for the class `name`, unless `value` is finite and positive.
void check_positive(std::string_view name, const char* option, double value);

/// Throws unless both training and tuning have a chance.
void check_train_probability(std::string_view name, double probability);

}  // namespace detail
}  // namespace fwdgrad
