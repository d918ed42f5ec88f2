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
  return flatten_and_join(draw_entries(sampler, layout, first, count), 1)
      .to(layout.working_dtype());
}

/// Copies the columns of `rows` into a tensor for each parameter.
std::vector<at::Tensor> split(const Layout& layout, const at::Tensor& rows) {
  std::vector<at::Tensor> tensors;
  int64_t offset = 0;
  for (const auto& entry : layout.entries) {
    const auto columns = rows.narrow(1, offset, entry.size()).clone(at::MemoryFormat::Contiguous);
    tensors.push_back(columns.view(entry.stacked(rows.size(0))));
    offset += entry.size();
  }
  return tensors;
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
    const auto scale = rows.square().mean(1, /*keepdim=*/true).rsqrt();
    return split(layout(), rows.mul_(scale));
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
    const auto [q, r] = at::linalg_qr(draw_matrix(sampler, layout(), 0, population()).t());
    // The frame is uniform, and the same on every device, only once R's diagonal is positive.
    const auto lengths = r.new_full({population()}, std::sqrt(static_cast<double>(dimension())));
    rows_ = q.mul_(lengths.copysign(r.diagonal())).t();
  }

 protected:
  [[nodiscard]] std::vector<at::Tensor> draw(int64_t first, int64_t count) const override {
    return split(layout(), rows_.narrow(0, first, count));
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
