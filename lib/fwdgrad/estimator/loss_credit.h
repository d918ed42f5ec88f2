// A credit is a linear map of slopes, so it can be applied to the losses instead. Each credited
// loss is then that of an independent problem, whose variables are one example's or one token's
// activations, and noises, rules and guesses need know nothing of tokens.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "fwdgrad/core/credit.h"

namespace fwdgrad::detail {

class LossCredit {
 public:
  /// What has a slope of its own.
  enum class Unit : uint8_t { kBatch, kExample, kToken };

  /// Gives the whole batch one slope.
  LossCredit() = default;
  /// For a closure that returns losses like these. Throws if their shape does not suit the credit.
  LossCredit(const Credit& credit, const at::Tensor& losses);

  [[nodiscard]] Unit unit() const { return unit_; }
  [[nodiscard]] int64_t examples() const { return examples_; }
  [[nodiscard]] int64_t tokens() const { return tokens_; }
  /// The number of problems, and the shape of their losses, which is empty for the whole batch.
  [[nodiscard]] int64_t count() const { return examples_ * (unit_ == Unit::kToken ? tokens_ : 1); }
  [[nodiscard]] std::vector<int64_t> problems() const;
  /// About how many problems' slopes are added up in one that is credited.
  [[nodiscard]] double slopes_added() const;

  /// From the closure's losses, returns those of the problems.
  [[nodiscard]] at::Tensor credited(const at::Tensor& losses) const;
  /// From credited losses or their slopes, `[..., problems]`, returns those of the mean loss.
  [[nodiscard]] at::Tensor mean_of(const at::Tensor& credited) const;

  /// These return sets of problems, `[sets, problems]`, on the CPU. The first are whole examples,
  /// and separate any two. The second are the tokens from some place on. The credit is unbiased
  /// only if noise in any set leaves all losses outside that set as they are.
  [[nodiscard]] at::Tensor example_sets() const;
  [[nodiscard]] at::Tensor later_token_sets() const;

 private:
  Unit unit_ = Unit::kBatch;
  int64_t examples_ = 1;
  int64_t tokens_ = 1;
  double discount_ = 1;
};

}  // namespace fwdgrad::detail
