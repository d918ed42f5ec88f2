#include "fwdgrad/estimator/reduced_guess.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/sub.h>

#include <cmath>

#include "fwdgrad/distributed/sharded.h"
#include "fwdgrad/estimator/predicted_slopes.h"
#include "fwdgrad/noise/noise_tensor.h"
#include "fwdgrad/noise/sampler.h"
#include "fwdgrad/runtime/rounding.h"

namespace fwdgrad::detail {
namespace {

/// A reduction's maps, on vectors that join all the tensors.
struct FlatReduction {
  const Reduction& reduction;
  const Layout& full;
  const Layout& small;

  [[nodiscard]] at::Tensor project(const at::Tensor& vector) const {
    return small.join(reduction.project(parts(full, vector)));
  }
  [[nodiscard]] at::Tensor embed(const at::Tensor& vector) const {
    return full.join(reduction.embed(parts(small, vector)));
  }
  [[nodiscard]] at::Tensor lift(const at::Tensor& sum, const at::Tensor& slopes, Key key) const {
    return full.join(reduction.lift(parts(small, sum), slopes, key));
  }

  /// Splits `vector` into tensors with the dtypes that a measurer's sums have.
  static std::vector<at::Tensor> parts(const Layout& layout, const at::Tensor& vector) {
    auto tensors = layout.split(vector);
    for (size_t i = 0; i < tensors.size(); ++i) {
      tensors[i] = tensors[i].to(c10::promoteTypes(layout.entries[i].dtype, at::kFloat));
    }
    return tensors;
  }
};

/// The part of the guess that the small directions do not see, and each member's normal along it.
class UnseenGuess {
 public:
  UnseenGuess(const FlatReduction& maps, const at::Tensor& guess, const at::Tensor& seen,
              at::Tensor normals)
      : part_(maps.embed(seen)), normals_(std::move(normals)) {
    at::sub_out(part_, guess, part_).nan_to_num_(0, 0, 0);
    leak_ = maps.project(part_);
    length_ = part_.dot(part_).sqrt();
    // Of a guess that is all seen, only rounding errors are left, and they point anywhere. Such a
    // part gets no normal, and `mean_if_negligible` stands in for its effect.
    const double least = std::sqrt(epsilon_of(guess.scalar_type()));
    negligible_ = length_.gt(guess.dot(guess).sqrt() * least).logical_not_();
    inverse_length_ = length_.reciprocal().masked_fill_(negligible_, 0);
    length_.masked_fill_(negligible_, 0);
  }

  [[nodiscard]] const at::Tensor& part() const { return part_; }
  /// What it adds to each predicted slope.
  [[nodiscard]] at::Tensor slopes() const { return normals_ * length_; }
  /// The multiple of the part that its slopes would have added to a mean, were they not left out.
  [[nodiscard]] at::Tensor mean_if_negligible(const at::Tensor& predicted) const {
    return count_usable(predicted).gt(0).logical_and_(negligible_).to(part_.scalar_type());
  }

  /// `lifted` is the lift of `sum`, the small directions summed with `coefficients`. Returns the
  /// multiple of the part that, added to it, puts the normals' sum in place of the lift's own.
  [[nodiscard]] at::Tensor correction(const at::Tensor& lifted, const at::Tensor& sum,
                                      const at::Tensor& coefficients) const {
    const auto drawn = (part_.dot(lifted) - leak_.dot(sum)) * inverse_length_;
    return ((coefficients.dot(normals_) - drawn) * inverse_length_).masked_fill_(negligible_, 0);
  }

 private:
  at::Tensor part_;
  at::Tensor normals_;
  /// The part's projection, which is zero but for rounding and nearly dependent examples. Allowing
  /// for it keeps `correction` from taking anything out of the embedded sum, which would be a bias.
  at::Tensor leak_;
  at::Tensor length_;
  at::Tensor inverse_length_;
  at::Tensor negligible_;
};

}  // namespace

PlainAndResidual reduced_with_guess(const Task& task, const Request& request,
                                    const WeightedSum& sum, const at::Tensor& guess) {
  const Measurement& measured = sum.measured;
  Request small = request;
  small.directions = measured.reduction->directions;
  const FlatReduction maps{.reduction = *measured.reduction,
                           .full = request.directions->layout(),
                           .small = small.directions->layout()};
  const Key key = Sampler::of(*request.directions)->key;

  const auto seen = maps.project(guess);
  const auto normals = noise_tensor({.key = key.fold(Purpose::kAlongGuess).value},
                                    request.directions->population(), 1, guess.device());
  const UnseenGuess unseen(maps, guess, seen, normals.squeeze(1).to(guess.scalar_type()));
  const auto shifts = unseen.slopes() + failures_of(measured.slopes);
  const Measurement predicted = sharded(predicted_slopes(small, seen, shifts), task.ranks)
                                    ->measure(small.everyone(), /*with_sums=*/true);

  // From here on, coefficients and sums are divided by the number of members that did not fail.
  const auto count = divisor_of(measured.slopes).to(guess.scalar_type());
  const auto d = usable(measured.slopes).to(guess.scalar_type()) / count;
  const auto d_sum = maps.small.join(measured.sums) / count;
  const auto plain = maps.full.join(whole_tensors(sum.gradients));
  plain.addcmul_(unseen.part(), unseen.correction(plain, d_sum, d));

  // The residual's coefficients are d - g = (1 - kappa) d - g'.
  const auto g = usable(predicted.slopes) / count;
  const auto kappa = usable(g.dot(d) / d.dot(d));
  const auto rest = (kappa * d) - g;
  const auto rest_sum = (kappa * d_sum) - (maps.small.join(predicted.sums) / count);
  const auto residual =
      maps.lift(rest_sum, rest.to(c10::promoteTypes(measured.slopes.scalar_type(), at::kFloat)),
                key.fold(Purpose::kGuessResidual));
  residual.addcmul_(unseen.part(), unseen.correction(residual, rest_sum, rest) -
                                       unseen.mean_if_negligible(predicted.slopes));
  return {.plain = plain, .residual = residual.addcmul_(plain, 1 - kappa)};
}

}  // namespace fwdgrad::detail
