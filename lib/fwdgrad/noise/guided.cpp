#include "fwdgrad/noise/guided.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros_like.h>

#include <cmath>

#include "fwdgrad/noise/noise_tensor.h"
#include "fwdgrad/noise/sampler.h"

namespace fwdgrad {
namespace {

at::Tensor row_dot(const at::Tensor& a, const at::Tensor& b) {
  return (a * b).sum(-1, /*keepdim=*/true);
}

/// The covariance C = outside I + inside U U^T. Vectors are `[..., D]`, and each problem has its
/// own U. Where U is empty, C = I.
struct Subspace {
  /// U: `[k, ..., D]`. A surrogate that adds no direction leaves a row of zeros.
  at::Tensor basis;
  /// These three are `[..., 1]`. `size` counts the rows of U that are not zero.
  at::Tensor size;
  at::Tensor outside;
  at::Tensor inside;

  Subspace(const at::Tensor& surrogates, double mix) : basis(at::zeros_like(surrogates)) {
    // If less than this is left of a unit vector, the rest may be only the rounding of float32.
    constexpr double kNewDirection = 1e-4;
    for (int64_t i = 0; i < surrogates.size(0); ++i) {
      auto v = surrogates[i] / surrogates[i].abs().amax(-1, /*keepdim=*/true);
      v = (v / row_dot(v, v).sqrt()).nan_to_num_(0, 0, 0);
      v -= project(v);
      v -= project(v);  // Gram-Schmidt is accurate only when it is done twice.
      const auto rest = row_dot(v, v).sqrt();
      basis[i].copy_((v / rest).masked_fill_(rest < kNewDirection, 0));
    }
    size = row_dot(basis, basis).sum(0).round();
    outside = size.new_full(size.sizes(), mix).masked_fill_(size == 0, 1);
    inside = (1 - outside) * surrogates.size(-1) / size.clamp_min(1);
  }

  /// U U^T v.
  [[nodiscard]] at::Tensor project(const at::Tensor& v) const {
    return (row_dot(basis, v) * basis).sum(0);
  }
  /// C^-1 v.
  [[nodiscard]] at::Tensor whiten(const at::Tensor& v) const {
    return (v - (inside / (inside + outside) * project(v))) / outside;
  }
};

class GuidedDirections final : public Directions {
 public:
  GuidedDirections(std::shared_ptr<const Directions> base, Subspace subspace, const Guide& guide,
                   uint64_t key)
      : Directions(*base, base->population()),
        base_(std::move(base)),
        subspace_(std::move(subspace)),
        guide_(guide),
        key_(key) {}

  static const Subspace& subspace_of(const Directions& directions) {
    return dynamic_cast<const GuidedDirections&>(directions).subspace_;
  }

  [[nodiscard]] std::vector<at::Tensor> rescale(std::vector<at::Tensor> sums) const override {
    const auto flat = layout().join(sums);
    // The division by D gives the estimate the size that it has with the paper's covariance.
    return layout().split(guide_.unbiased
                              ? subspace_.whiten(flat)
                              : flat * (guide_.scale / static_cast<double>(dimension())));
  }

 protected:
  [[nodiscard]] std::vector<at::Tensor> draw(int64_t first, int64_t count) const override {
    const auto basis = subspace_.basis.movedim(0, -2);
    auto shape = basis.sizes().vec();
    shape.pop_back();
    const detail::Stream stream{.key = key_,
                                .member = static_cast<uint32_t>(first),
                                .tensor = static_cast<uint32_t>(layout().entries.size())};
    const auto mixture = noise_tensor(stream, count, basis.numel() / dimension(), basis.device())
                             .unflatten(1, shape)
                             .to(basis);
    const auto rows =
        detail::flatten_and_join(base_->members(first, count), 1 + layout().problem_dims())
            .to(basis)
            .mul_(subspace_.outside.sqrt());
    const auto within = (mixture * subspace_.inside.sqrt()).unsqueeze(-2).matmul(basis).squeeze(-2);
    return layout().split(rows.add_(within));
  }

 private:
  std::shared_ptr<const Directions> base_;
  Subspace subspace_;
  Guide guide_;
  uint64_t key_;
};

}  // namespace

GuidedNoise::GuidedNoise(const Guide& guide, Distribution distribution, int64_t rank)
    : base_(detail::standard_noise(distribution, rank)), guide_(guide) {
  TORCH_CHECK_VALUE(guide.history >= 1, kName, ": history must be at least 1, but is ",
                    guide.history, ".");
  TORCH_CHECK_VALUE(guide.mix > 0 && guide.mix <= 1, kName,
                    ": mix must be above 0 and at most 1, but is ", guide.mix, ".");
  TORCH_CHECK_VALUE(std::isfinite(guide.scale) && guide.scale > 0, kName,
                    ": scale must be finite and positive, but is ", guide.scale, ".");
}

std::shared_ptr<const Directions> GuidedNoise::draw(const DrawContext& context) const {
  const Layout& layout = context.layout;
  auto shape = layout.flat_shape();
  shape.insert(shape.begin(), 0);
  const auto none = at::empty(shape, at::device(layout.device).dtype(layout.working_dtype()));
  const auto& kept = surrogates_.defined() ? surrogates_ : none;
  TORCH_CHECK_VALUE(kept.sizes().slice(1) == none.sizes().slice(1), kName,
                    ": the surrogates have shape ", kept.sizes().slice(1),
                    ", but the trainable parameters need ", none.sizes().slice(1),
                    ". Other trainable parameters need a new estimator.");
  return std::make_shared<GuidedDirections>(
      base_->draw(context), Subspace(kept.to(none), guide_.mix), guide_, context.key);
}

std::optional<double> GuidedNoise::variance(const Directions& directions,
                                            const at::Tensor& gradient) const {
  const NoiseTraits base = base_->traits();
  if (base.distribution != Distribution::kGaussian || base.rank > 0) {
    return std::nullopt;
  }
  const Subspace& c = GuidedDirections::subspace_of(directions);
  const auto& g = gradient;
  const auto dimension = static_cast<double>(g.size(-1));
  const auto shaped = (c.outside * g) + (c.inside * c.project(g));
  const auto inverse_trace = ((dimension - c.size) / c.outside) + (c.size / (c.outside + c.inside));
  const auto of_one_member = guide_.unbiased
                                 ? (inverse_trace * row_dot(g, shaped)) + row_dot(g, g)
                                 : ((dimension * row_dot(g, shaped)) + row_dot(shaped, shaped)) *
                                       std::pow(guide_.scale / dimension, 2);
  return of_one_member.sum().item<double>() / static_cast<double>(directions.population());
}

void GuidedNoise::update(const NoiseFeedback& feedback) {
  if (guide_.from_estimates) {
    // A biased estimate leans towards the present surrogates. Kept as it is, it would pull the next
    // estimate the same way, and the subspace would never turn towards the gradient.
    const Subspace& subspace = GuidedDirections::subspace_of(feedback.readings.directions());
    add_surrogate(guide_.unbiased ? feedback.estimate : subspace.whiten(feedback.estimate));
  }
}

void GuidedNoise::add_surrogate(const at::Tensor& gradient) {
  TORCH_CHECK_VALUE(
      gradient.defined() && gradient.dim() > 0 &&
          (!surrogates_.defined() || gradient.sizes() == surrogates_.sizes().slice(1)),
      kName, ": each surrogate must have the shape [..., D], but one has ", gradient.sizes(), ".");
  std::vector rows{gradient.detach().unsqueeze(0)};
  if (surrogates_.defined()) {
    rows.push_back(surrogates_.slice(0, 0, guide_.history - 1).to(gradient));
  }
  surrogates_ = at::cat(rows);
}

}  // namespace fwdgrad
