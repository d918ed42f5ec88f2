#include "fwdgrad/directions/sampler.h"

#include <ATen/ops/linalg_qr.h>

#include <cmath>

#include "fwdgrad/directions/noise_tensor.h"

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
  IndependentDirections(const Sampler& sampler, Layout layout)
      : Directions(std::move(layout), sampler.population), sampler_(sampler) {}

 protected:
  [[nodiscard]] std::vector<at::Tensor> draw(int64_t first, int64_t count) const override {
    if (sampler_.entrywise()) {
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

}  // namespace

std::unique_ptr<Directions> Sampler::directions(Layout layout) const {
  if (distribution == Distribution::kOrthogonal) {
    return std::make_unique<OrthogonalDirections>(*this, std::move(layout));
  }
  return std::make_unique<IndependentDirections>(*this, std::move(layout));
}

}  // namespace fwdgrad::detail
