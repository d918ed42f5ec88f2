#include "fwdgrad/estimator/loss_credit.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <bit>
#include <cmath>

namespace fwdgrad::detail {
namespace {

/// Returns a few subsets of the examples, `[subsets, examples]`, such that for any two examples
/// some subset holds the first and not the second. Each example is in its own choice of half the
/// subsets, and no such choice contains another (Sperner 1928): 9 subsets serve 126 examples.
at::Tensor separating_halves(int64_t examples) {
  for (int subsets = 0;; ++subsets) {
    std::vector<int64_t> choices;
    for (uint64_t bits = 0; bits < uint64_t{1} << subsets; ++bits) {
      if (std::popcount(bits) == subsets / 2) {
        choices.push_back(static_cast<int64_t>(bits));
      }
    }
    if (std::ssize(choices) >= examples) {
      const auto places = at::arange(subsets, at::kLong).unsqueeze(1);
      return at::tensor(choices).slice(0, 0, examples).bitwise_right_shift(places).bitwise_and(1) ==
             1;
    }
  }
}

}  // namespace

LossCredit::LossCredit(const Credit& credit, const at::Tensor& losses)
    : discount_(discount_of(credit)) {
  const bool by_example = std::holds_alternative<ExampleCredit>(credit);
  const bool has_examples = (losses.dim() == 1 || losses.dim() == 2) && losses.numel() > 0;
  TORCH_CHECK_VALUE(
      has_examples || (by_example && losses.numel() == 1),
      "fwdgrad::Estimator: to perturb activations, the closure must return a loss for "
      "each example or token, as [examples] or [examples, tokens]",
      by_example ? ", or their mean" : ", which this credit needs", ", but returned the shape ",
      losses.sizes(), ".");
  if (has_examples) {
    examples_ = losses.size(0);
    tokens_ = losses.numel() / examples_;
    unit_ = by_example || tokens_ == 1 ? Unit::kExample : Unit::kToken;
  }
}

std::vector<int64_t> LossCredit::problems() const {
  return unit_ == Unit::kBatch ? std::vector<int64_t>() : std::vector{count()};
}

double LossCredit::slopes_added() const {
  const double later_tokens = static_cast<double>(tokens_ + 1) / 2;
  return unit_ == Unit::kToken ? 1 / std::max(1 - (discount_ * discount_), 1 / later_tokens) : 1;
}

at::Tensor LossCredit::credited(const at::Tensor& losses) const {
  if (unit_ == Unit::kBatch) {
    return losses.mean();
  }
  if (losses.dim() == 1) {
    return losses;
  }
  auto sums = losses.to(c10::promoteTypes(losses.scalar_type(), at::kFloat));
  if (unit_ == Unit::kExample) {
    return sums.mean(1);
  }
  // Each round doubles the number of later tokens in a sum. A product with a triangular matrix
  // would be rounded by the caller's autocast, and would spread a NaN to the later tokens.
  for (int64_t reach = 1; discount_ > 0 && reach < tokens_; reach *= 2) {
    sums = sums.add(at::constant_pad_nd(sums.slice(1, reach), {0, reach}),
                    std::pow(discount_, static_cast<double>(reach)));
  }
  return sums.flatten();
}

at::Tensor LossCredit::mean_of(const at::Tensor& credited) const {
  if (unit_ != Unit::kToken) {
    return unit_ == Unit::kBatch ? credited : credited.mean(-1);
  }
  // A token's own value is its credited one, less the discount times the next token's.
  const auto next = credited.unflatten(-1, {examples_, tokens_}).slice(-1, 1).sum({-2, -1});
  return credited.sum(-1).sub(next, discount_) / count();
}

at::Tensor LossCredit::example_sets() const {
  return separating_halves(examples_).repeat_interleave(count() / examples_, 1);
}

at::Tensor LossCredit::later_token_sets() const {
  const auto firsts = at::tensor({int64_t{1}, tokens_ / 2, tokens_ - 1}).unsqueeze(1);
  return at::arange(tokens_).ge(firsts).repeat({1, examples_});
}

}  // namespace fwdgrad::detail
