#include "fwdgrad/run/clean_products.h"

namespace fwdgrad::detail {
namespace {

/// A layer with a smaller weight is computed about as soon as its input is compared.
constexpr int64_t kLeastKeptWeight = 4096;

std::vector<int64_t> state_of(const at::Tensor& weight) {
  std::vector<int64_t> state{weight._version(), weight.storage_offset()};
  state.insert(state.end(), weight.sizes().begin(), weight.sizes().end());
  state.insert(state.end(), weight.strides().begin(), weight.strides().end());
  return state;
}

}  // namespace

at::Tensor CleanProducts::apply(const Layer& layer, const at::Tensor& input,
                                const at::Tensor& weight) {
  if (!input.is_cpu() || layer.kind == Layer::Kind::kLookup || weight.numel() < kLeastKeptWeight ||
      weight.is_inference()) {
    return layer.apply(input, weight);
  }
  if (const size_t place = next_++; place < kept_.size()) {
    const Kept& kept = kept_[place];
    const bool same =
        kept.weight_memory._unsafe_get_target() == weight.storage().unsafeGetStorageImpl() &&
        kept.weight_state == state_of(weight) && kept.layer == layer && kept.input.equal(input);
    return same ? kept.output.clone() : layer.apply(input, weight);
  }
  auto output = layer.apply(input, weight);
  room_ -= static_cast<int64_t>(input.nbytes() + output.nbytes());
  if (room_ >= 0) {
    kept_.push_back({.layer = layer,
                     .input = input.clone(),
                     .weight_memory = weight.storage().getWeakStorageImpl(),
                     .weight_state = state_of(weight),
                     .output = output.clone()});
  }
  return output;
}

}  // namespace fwdgrad::detail
