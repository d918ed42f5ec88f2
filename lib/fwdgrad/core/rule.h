// A rule turns the slopes d along the directions E into the coefficients c of the estimate E^T c.
#pragma once

#include <ATen/core/Tensor.h>

#include <concepts>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "fwdgrad/core/readings.h"

namespace fwdgrad {

/// What a rule promises, and what it needs. It is always safe to promise nothing.
struct RuleTraits {
  /// With unbiased noise, the estimate's mean is the gradient.
  bool unbiased = false;
  /// The coefficients are a linear function of the slopes alone, so a guess can be subtracted.
  bool linear = false;
  /// They are the slopes over the number of finite ones. Each direction is then added while it is
  /// at hand, which saves drawing it twice and allows the reduced draw.
  bool averages = false;
  /// The estimate is the gradient's projection on the span of the directions, times D / S.
  bool projects = false;
  /// The fewest perturbed losses that it works with. Any number above zero rules out `Dual`.
  int64_t min_losses = 0;
  /// Each slope must be that of the whole loss, which rules out `Plain` and `split_batch`.
  bool needs_exact_slopes = false;
  /// It reads `Readings::curvature`, so the objective must show its outputs.
  bool needs_curvature = false;
};

/// Derive from this, and set `EstimatorOptions::rule`, to weigh the directions in a way of your
/// own. docs/adding-a-method.md shows how.
class CoefficientRule {
 public:
  virtual ~CoefficientRule() = default;

  /// Returns c, in the shape of the slopes. A value that is not finite counts as zero. Every rank
  /// calls this, so the result must depend on the readings alone.
  [[nodiscard]] virtual at::Tensor coefficients(const Readings& readings) const = 0;

  [[nodiscard]] virtual RuleTraits traits() const { return {}; }

  /// Stands in errors. By default it is the name of the class.
  [[nodiscard]] virtual std::string name() const { return c10::demangle(typeid(*this).name()); }
};

/// Holds any rule: a `CoefficientRule`, a shared pointer to one, or a struct with the member
/// functions `coefficients` and `traits`, as `MeanOfSlopes` and `GaussNewton` are.
class Rule {
 public:
  template <typename Given>
    requires requires(const Given& rule, const Readings& readings) { rule.coefficients(readings); }
  Rule(Given rule) {
    if constexpr (std::derived_from<Given, CoefficientRule>) {
      rule_ = std::make_shared<Given>(std::move(rule));
    } else {
      rule_ = std::make_shared<Adapted<Given>>(std::move(rule));
    }
  }

  template <std::derived_from<CoefficientRule> Given>
  Rule(std::shared_ptr<Given> rule) : rule_(std::move(rule)) {
    TORCH_CHECK_VALUE(rule_, "fwdgrad::Rule: the pointer is null.");
  }

  const std::shared_ptr<const CoefficientRule>& operator->() const { return rule_; }

  /// Returns the rule if it has the type `Given`, and otherwise null.
  template <typename Given>
  [[nodiscard]] const Given* target() const {
    return dynamic_cast<const Given*>(rule_.get());
  }

 private:
  /// It derives from `Given` so that `target` can find that.
  template <typename Given>
  // NOLINTNEXTLINE(misc-multiple-inheritance)
  struct Adapted final : CoefficientRule, Given {
    explicit Adapted(Given rule) : Given(std::move(rule)) {}
    [[nodiscard]] at::Tensor coefficients(const Readings& readings) const override {
      return Given::coefficients(readings);
    }
    [[nodiscard]] RuleTraits traits() const override { return Given::traits(); }
    [[nodiscard]] std::string name() const override { return c10::demangle_type<Given>(); }
  };

  std::shared_ptr<const CoefficientRule> rule_;
};

/// Maps the losses in the last dimension to their ranks, spaced evenly from -1/2 for the lowest to
/// 1/2. Ties share their mean rank, and those that are not finite tie for last.
at::Tensor centred_ranks(const at::Tensor& losses);

/// Maps the N losses in the last dimension to utilities that sum to zero. That of the k-th lowest
/// is max(0, ln(N / 2 + 1) - ln k), normalised to sum to 1, less 1 / N. Ties share their mean
/// utility, and those that are not finite tie for last.
at::Tensor nes_utilities(const at::Tensor& losses);

namespace detail {

/// Returns the losses in float64, with positive infinity for each that is not finite.
at::Tensor failures_last(const at::Tensor& losses);

}  // namespace detail

}  // namespace fwdgrad
