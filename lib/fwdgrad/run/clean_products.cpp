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

bool are_equal(const at::Tensor& left, const at::Tensor& right) {
  return left.dtype() == right.dtype() && left.equal(right);
}

}  // namespace

at::Tensor CleanProducts::apply(const Layer& layer, const at::Tensor& input,
                                const at::Tensor& weight) {
  if (!input.is_cpu() || layer.kind == Layer::Kind::kLookup || weight.numel() < kLeastKeptWeight ||
      weight.is_inference()) {
    return layer.apply(input, weight);
  }
  if (const size_t place = next_++; place < kept_.size()) {
    Kept& kept = kept_[place];
    if (kept.weight_memory._unsafe_get_target() != weight.storage().unsafeGetStorageImpl() ||
        kept.weight_state != state_of(weight) || kept.layer != layer ||
        kept.input.sizes() != input.sizes() || kept.input.dtype() != input.dtype()) {
      return layer.apply(input, weight);
    }
    // The first run may have rounded otherwise, as fused attention does.
    if (!kept.input.equal(input)) {
      kept.output = layer.apply(input, weight);
      const bool repeats = place > 0 && are_equal(kept_[place - 1].input, input);
      kept.input = repeats ? kept_[place - 1].input : input.clone();
    }
    return kept.output.clone();
  }
  auto output = layer.apply(input, weight);
  // Layers often share an input, as attention's do.
  const bool repeats = room_ >= 0 && !kept_.empty() && are_equal(kept_.back().input, input);
  room_ -= static_cast<int64_t>((repeats ? 0 : input.nbytes()) + output.nbytes());
  if (room_ >= 0) {
    kept_.push_back({.layer = layer,
                     .input = repeats ? kept_.back().input : input.clone(),
                     .weight_memory = weight.storage().getWeakStorageImpl(),
                     .weight_state = state_of(weight),
                     .output = output.clone()});
  }
  return output;
}

}  // namespace fwdgrad::detail
