#include "fwdgrad/fused/perceptron_reduction.h"

#include "fwdgrad/noise/sampler.h"
#include "fwdgrad/runtime/simd_algebra.h"

namespace fwdgrad::detail {
namespace {

/// Makes the last column of `matrix` the bias of `layer`, and the other columns its weight.
void set_weight_and_bias(std::vector<at::Tensor>& tensors, size_t layer, const at::Tensor& matrix) {
  tensors[2 * layer] = matrix.slice(1, 0, -1);
  tensors[(2 * layer) + 1] = matrix.select(1, -1);
}

}  // namespace

PerceptronReduction::PerceptronReduction(const Directions& dense,
                                         std::map<size_t, ReducedDraw> draws, const Ranks& ranks)
    : draws_(std::move(draws)), ranks_(ranks) {
  Layout layout = dense.layout();
  for (const auto& [layer, draw] : draws_) {
    layout.entries[2 * layer].shape[1] = draw.basis().size(0);
    layout.entries[(2 * layer) + 1].shape = {0};
  }
  directions = Sampler::of(dense)->directions(std::move(layout));
}

std::vector<at::Tensor> PerceptronReduction::embed(at::TensorList small) const {
  auto full = small.vec();
  for (const auto& [layer, draw] : draws_) {
    set_weight_and_bias(full, layer, large_product(small[2 * layer], draw.basis()));
  }
  return full;
}

std::vector<at::Tensor> PerceptronReduction::project(at::TensorList full) const {
  auto small = full.vec();
  for (const auto& [layer, draw] : draws_) {
    const at::Tensor& bias = full[(2 * layer) + 1];
    small[2 * layer] = large_product(full[2 * layer], draw.basis().slice(1, 0, -1).t())
                           .addr_(bias, draw.basis().select(1, -1));
    small[(2 * layer) + 1] = bias.narrow(0, 0, 0);
  }
  return small;
}

std::vector<at::Tensor> PerceptronReduction::lift(at::TensorList sums, const at::Tensor& slopes,
                                                  Key key) const {
  auto full = sums.vec();
  for (const auto& reduced : draws_) {
    const size_t layer = reduced.first;
    const ReducedDraw& draw = reduced.second;
    const at::Tensor& small = sums[2 * layer];
    const auto lift_rows = [&](int64_t first, int64_t count) {
      return draw.lift(small.narrow(0, first, count), slopes, layer == 0 ? key : key.fold(layer),
                       first);
    };
    set_weight_and_bias(full, layer,
                        ranks_.by_rows(small.size(0), draw.basis().size(1), small, lift_rows));
  }
  return full;
}

}  // namespace fwdgrad::detail
