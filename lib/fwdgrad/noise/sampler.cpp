#include "fwdgrad/noise/sampler.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/linalg_qr.h>
#include <c10/util/accumulate.h>

#include <cmath>

#include "fwdgrad/noise/noise_tensor.h"

namespace fwdgrad::detail {
namespace {

std::vector<at::Tensor> draw_entries(const Sampler& sampler, const Layout& layout, int64_t first,
                                     int64_t count) {
  std::vector<at::Tensor> tensors;
  for (const auto& entry : layout.entries) {
    const auto stream = sampler.stream(first, tensors.size());
    tensors.push_back(
        noise_tensor(stream, count, entry.size(), layout.device).view(entry.stacked(count)));
  }
  return tensors;
}

at::Tensor draw_matrix(const Sampler& sampler, const Layout& layout, int64_t first, int64_t count) {
  return flatten_and_join(draw_entries(sampler, layout, first, count), 1 + layout.problem_dims())
      .to(layout.working_dtype());
}

/// Members that do not depend on each other, regenerated whenever they are asked for.
class IndependentDirections final : public Directions {
 public:
  IndependentDirections(Sampler sampler, Layout layout)
      : Directions(std::move(layout), sampler.population), sampler_(std::move(sampler)) {}

 protected:
  [[nodiscard]] std::vector<at::Tensor> draw(int64_t first, int64_t count) const override {
    if (sampler_.distribution != Distribution::kSphere) {
      return draw_entries(sampler_, layout(), first, count);
    }
    const auto rows = draw_matrix(sampler_, layout(), first, count);
    const auto scale = rows.square().mean(-1, /*keepdim=*/true).rsqrt();
    return layout().split(rows.mul_(scale));
  }

 private:
  Sampler sampler_;
};

/// Gaussian members after Gram-Schmidt.
class OrthogonalDirections final : public Directions {
 public:
  OrthogonalDirections(const Sampler& sampler, Layout parameters)
      : Directions(std::move(parameters), sampler.population) {
    TORCH_CHECK_VALUE(population() <= dimension(), "fwdgrad: there are at most ", dimension(),
                      " orthogonal directions for ", dimension(),
                      " parameters, but the population is ", population(), ".");
    const auto [q, r] =
        at::linalg_qr(draw_matrix(sampler, layout(), 0, population()).movedim(0, -1));
    // The frame is uniform, and the same on every device, only once R's diagonal is positive.
    const auto diagonal = r.diagonal(0, -2, -1).unsqueeze(-2);
    const auto length = r.new_full({}, std::sqrt(static_cast<double>(dimension())));
    rows_ = q.mul_(length.copysign(diagonal)).movedim(-1, 0);
  }

 protected:
  [[nodiscard]] std::vector<at::Tensor> draw(int64_t first, int64_t count) const override {
    return layout().split(rows_.narrow(0, first, count).clone());
  }

 private:
  at::Tensor rows_;
};

/// Forms the products of low-rank factors, for backends that cannot use the factors as they are.
class LowRankDirections final : public Directions {
 public:
  LowRankDirections(const Sampler& sampler, const Layout& layout)
      : Directions(layout, sampler.population), factors_(sampler.factors(layout)) {}

 protected:
  [[nodiscard]] std::vector<at::Tensor> draw(int64_t first, int64_t count) const override {
    auto tensors = factors_->members(first, count);
    const int64_t leading = layout().problem_dims();
    for (size_t i = 0; i < tensors.size(); ++i) {
      const auto& entry = layout().entries[i];
      if (std::ssize(entry.shape) > leading + 1) {
        const auto left = tensors[i].slice(-1, 0, entry.shape[leading]);
        const auto right = tensors[i].slice(-1, entry.shape[leading]);
        tensors[i] =
            left.div(std::sqrt(left.size(-2))).mT().matmul(right).view(entry.stacked(count));
      }
    }
    return tensors;
  }

 private:
  std::unique_ptr<Directions> factors_;
};

/// Other directions, mixed with Gaussian noise in a subspace.
class GuidedDirections final : public Directions {
 public:
  GuidedDirections(std::unique_ptr<Directions> base, Subspace guide, Key key, Layout layout)
      : Directions(std::move(layout), base->population()),
        base_(std::move(base)),
        guide_(std::move(guide)),
        key_(key) {}

 protected:
  [[nodiscard]] std::vector<at::Tensor> draw(int64_t first, int64_t count) const override {
    const auto basis = guide_.basis.movedim(0, -2);
    auto shape = basis.sizes().vec();
    shape.pop_back();
    const Stream stream{.key = key_.value,
                        .member = static_cast<uint32_t>(first),
                        .tensor = static_cast<uint32_t>(layout().entries.size())};
    const auto mixture = noise_tensor(stream, count, basis.numel() / dimension(), basis.device())
                             .unflatten(1, shape)
                             .to(basis);
    const auto rows = flatten_and_join(base_->members(first, count), 1 + layout().problem_dims())
                          .to(basis)
                          .mul_(guide_.outside.sqrt());
    const auto within = (mixture * guide_.inside.sqrt()).unsqueeze(-2).matmul(basis).squeeze(-2);
    return layout().split(rows.add_(within));
  }

 private:
  std::unique_ptr<Directions> base_;
  Subspace guide_;
  Key key_;
};

std::unique_ptr<Directions> unguided_directions(const Sampler& sampler, const Layout& layout) {
  if (sampler.distribution == Distribution::kOrthogonal) {
    return std::make_unique<OrthogonalDirections>(sampler, layout);
  }
  if (sampler.rank > 0) {
    return std::make_unique<LowRankDirections>(sampler, layout);
  }
  return std::make_unique<IndependentDirections>(sampler, layout);
}

}  // namespace

std::unique_ptr<Directions> Sampler::directions(Layout layout) const {
  auto base = unguided_directions(*this, layout);
  if (!guide) {
    return base;
  }
  return std::make_unique<GuidedDirections>(std::move(base), *guide, key, std::move(layout));
}

std::unique_ptr<Directions> Sampler::factors(Layout layout) const {
  const auto dtype = layout.working_dtype();
  for (auto& entry : layout.entries) {
    const auto own = at::IntArrayRef(entry.shape).slice(layout.problem_dims());
    if (own.size() > 1) {
      const int64_t sides = own[0] + c10::multiply_integers(own.slice(1));
      entry.shape = layout.problems;
      entry.shape.insert(entry.shape.end(), {rank, sides});
    }
    entry.dtype = dtype;
  }
  return std::make_unique<IndependentDirections>(*this, std::move(layout));
}

}  // namespace fwdgrad::detail
