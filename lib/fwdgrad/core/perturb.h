// What the directions perturb.
#pragma once

#include <cstdint>

namespace fwdgrad {

/// With all but the first, each example gets its own noise and its own slope. That estimates
/// delta, its loss's gradient in each layer's output, and a weight's gradient is then the mean of
/// delta times the layer's input. The variance grows with the number of units, not of weights.
enum class Perturb : uint8_t {
  kWeights,
  /// The output of each linear layer, convolution or embedding (Ren et al. 2022, arXiv:2210.03310).
  /// A layer whose outputs for one slope outnumber its weights, as in LoRA, gets noise on those.
  kActivations,
  /// For an `Mlp`: each hidden layer only within the range of the next layer's weights, where its
  /// gradient lies. Unbiased, with fewer dimensions wherever the next layer is narrower.
  kRange,
  /// For an `Mlp`: each hidden layer along M W^T e, with W the next layer's weights and M the
  /// activation's derivative (Singhal et al. 2023, arXiv:2312.04709). Biased.
  kTranspose,
};

}  // namespace fwdgrad
