#include "fwdgrad/noise/sampler.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/linalg_qr.h>
#include <c10/util/accumulate.h>

#include <cmath>

#include "fwdgrad/noise/noise_tensor.h"
#include "fwdgrad/noise/standard.h"

namespace fwdgrad::detail {
namespace {

constexpr int64_t kHeldValues = int64_t{1} << 16;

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

class SampledDirections : public Directions {
 public:
  SampledDirections(const Sampler& sampler, Layout layout)
      : Directions(std::move(layout), sampler.population), sampler_(sampler) {}

  [[nodiscard]] const Sampler& sampler() const { return sampler_; }

  [[nodiscard]] Chunk chunk(Members range, bool lazily) const override {
    if (factor_layout() == nullptr && !(lazily && sampler_.entrywise())) {
      return Directions::chunk(range, lazily);
    }
    Chunk result{.members = range};
    for (size_t place = 0; place < layout().entries.size(); ++place) {
      const NoiseSource source = sampler_.source(layout(), place, range);
      if (sampler_.factors > 0 && source.entry.shape.size() > 1) {
        result.parts.push_back(
            factor_noise(source, sampler_.factors, layout().working_dtype(), lazily));
      } else {
        const auto streamed = streamed_noise(source);
        // A vector's noise takes little memory, and then serves both members of a pair.
        const bool holds = !lazily || (range.count == 1 && source.entry.shape.size() == 1 &&
                                       source.entry.size() <= kHeldValues);
        result.parts.push_back(holds ? std::make_shared<HeldNoise>(streamed->formed()) : streamed);
      }
    }
    return result;
  }

 private:
  Sampler sampler_;
};

/// Members that do not depend on each other, regenerated whenever they are asked for.
class IndependentDirections final : public SampledDirections {
 public:
  using SampledDirections::SampledDirections;

 protected:
  [[nodiscard]] std::vector<at::Tensor> draw(int64_t first, int64_t count) const override {
    if (sampler().distribution != Distribution::kSphere) {
      return draw_entries(sampler(), layout(), first, count);
    }
    const auto rows = draw_matrix(sampler(), layout(), first, count);
    const auto scale = rows.square().mean(-1, /*keepdim=*/true).rsqrt();
    return layout().split(rows.mul_(scale));
  }
};

/// Gaussian members after Gram-Schmidt.
class OrthogonalDirections final : public SampledDirections {
 public:
  OrthogonalDirections(const Sampler& sampler, Layout parameters)
      : SampledDirections(sampler, std::move(parameters)) {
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

/// With r factors, a q x p matrix is drawn as `[r, q + p]`, which holds A^T beside R^T. A tensor of
/// more dimensions is a matrix with the first as its rows. A vector has dense noise.
class LowRankDirections final : public SampledDirections {
 public:
  LowRankDirections(const Sampler& sampler, const Layout& layout)
      : SampledDirections(sampler, layout), factors_(layout) {
    for (auto& entry : factors_.entries) {
      if (const auto own = at::IntArrayRef(entry.shape).slice(layout.problem_dims());
          own.size() > 1) {
        const int64_t sides = own[0] + c10::multiply_integers(own.slice(1));
        entry.shape = layout.problems;
        entry.shape.insert(entry.shape.end(), {sampler.factors, sides});
      }
    }
  }

  [[nodiscard]] const Layout* factor_layout() const override {
    return layout().problems.empty() ? &factors_ : nullptr;
  }

 protected:
  [[nodiscard]] std::vector<at::Tensor> draw(int64_t first, int64_t count) const override {
    auto tensors = draw_entries(sampler(), factors_, first, count);
    const int64_t leading = layout().problem_dims();
    for (size_t i = 0; i < tensors.size(); ++i) {
      const auto& entry = layout().entries[i];
      if (std::ssize(entry.shape) > leading + 1) {
        tensors[i] =
            product_of_factors(tensors[i].to(layout().working_dtype()), entry.shape[leading])
                .view(entry.stacked(count));
      }
    }
    return tensors;
  }

 private:
  Layout factors_;
};

class StandardNoise final : public Noise {
 public:
  StandardNoise(Distribution distribution, int64_t factors)
      : distribution_(distribution), factors_(factors) {}

  [[nodiscard]] std::shared_ptr<const Directions> draw(const DrawContext& context) const override {
    return draw_standard(context, distribution_, factors_);
  }
  [[nodiscard]] NoiseTraits traits() const override {
    // Low-rank directions favour no weight over another in their covariance, but their span does.
    return {.unbiased = true,
            .symmetric = factors_ == 0,
            .distribution = distribution_,
            .rank = factors_,
            .weights_only = factors_ > 0};
  }
  [[nodiscard]] std::string name() const override {
    return factors_ > 0 ? "low-rank noise" : "standard noise";
  }

 private:
  Distribution distribution_;
  int64_t factors_;
};

}  // namespace

void check_low_rank(const char* caller, Distribution distribution, int64_t factors) {
  constexpr int64_t kMaxRank = 4096;
  TORCH_CHECK_VALUE(factors >= 0 && factors <= kMaxRank, caller,
                    ": rank must be from 1 to 4,096, or 0 for full rank, but is ", factors, ".");
  TORCH_CHECK_VALUE(factors == 0 || has_independent_entries(distribution), caller,
                    ": the factors of low-rank noise must be Gaussian or Rademacher.");
}

std::shared_ptr<Noise> standard_noise(Distribution distribution, int64_t factors) {
  check_low_rank("fwdgrad::Estimator", distribution, factors);
  return std::make_shared<StandardNoise>(distribution, factors);
}

const Sampler* Sampler::of(const Directions& directions) {
  const auto* sampled = dynamic_cast<const SampledDirections*>(&directions);
  return sampled != nullptr ? &sampled->sampler() : nullptr;
}

std::shared_ptr<const Directions> Sampler::directions(Layout layout) const {
  if (distribution == Distribution::kOrthogonal) {
    return std::make_shared<OrthogonalDirections>(*this, std::move(layout));
  }
  if (factors > 0) {
    return std::make_shared<LowRankDirections>(*this, layout);
  }
  return std::make_shared<IndependentDirections>(*this, std::move(layout));
}

}  // namespace fwdgrad::detail
