#include "fwdgrad/core/perturbation.h"

namespace fwdgrad::detail {

void Perturbation::add_offsets(const OffsetUse& /*use*/, const at::Tensor& /*outputs*/) const {
  TORCH_INTERNAL_ASSERT(false, "dense noise has no offsets");
}

LazyTensor HeldNoise::sum(const at::Tensor& coefficients) const {
  LazyTensor result{.shape = c10::DimVector(values_.sizes().slice(1))};
  result.add_rows = [noise = values_.reshape({values_.size(0), result.rows(), result.columns()}),
                     coefficients](const at::Tensor& sum, int64_t /*first*/, int64_t /*count*/) {
    return add_weighted(sum, noise, coefficients);
  };
  return result;
}

std::vector<at::Tensor> Chunk::formed() const {
  std::vector<at::Tensor> tensors;
  for (const auto& part : parts) {
    tensors.push_back(part->formed());
  }
  return tensors;
}

at::Tensor add_weighted(const at::Tensor& sum, const at::Tensor& noise,
                        const at::Tensor& coefficients) {
  if (!coefficients.defined() || noise.numel() == 0) {
    return noise[0];
  }
  // A sum of many 16-bit terms would lose most of its digits.
  const auto weights = coefficients.to(c10::promoteTypes(noise.scalar_type(), at::kFloat));
  c10::DimVector shape(weights.sizes());
  shape.push_back(-1);
  const auto rows = noise.reshape(shape);
  const auto columns = [&] { return rows.to(weights.scalar_type()).t(); };
  if (weights.dim() == 1 && sum.defined()) {
    sum.view(-1).addmv_(columns(), weights);
    return sum;
  }
  auto part = weights.dim() == 1 && rows.size(0) > 1 ? columns().mv(weights).unsqueeze(0)
                                                     : rows.mul(weights.unsqueeze(-1));
  part = (part.size(0) > 1 ? part.sum(0) : part).reshape(noise.sizes().slice(1));
  return sum.defined() ? sum.add_(part) : part;
}

}  // namespace fwdgrad::detail
