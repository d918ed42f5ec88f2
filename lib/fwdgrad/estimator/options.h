// How an Estimator draws its directions and measures along them.
#pragma once

#include <cstdint>
#include <memory>

#include "fwdgrad/core/probe.h"
#include "fwdgrad/estimator/guess_use.h"
#include "fwdgrad/theory/distribution.h"

namespace fwdgrad {

class Guess;

/// What computes the slopes. Every backend is forward-only, and gives estimates of the same law.
enum class Backend : uint8_t {
  /// `kFused` where it applies, else `kTorch`.
  kAuto,
  /// The tuned path. It needs an objective from `Mlp::cross_entropy`, in float32 or float64, with
  /// all of that model's parameters trainable.
  kFused,
  /// LibTorch's dual tensors and batched operators, on any closure.
  kTorch,
};

/// Set these by name. New options may come between them, but their order stays.
struct EstimatorOptions {
  /// S, the number of directions in each estimate: from 1 to 2^32.
  int64_t population = 1;
  Probe probe = Dual{};
  Distribution distribution = Distribution::kGaussian;
  /// Decides all directions. LibTorch's global generator plays no part.
  uint64_t seed = 0;
  Backend backend = Backend::kAuto;
  /// Lets the fused backend draw only the Gaussian noise that the batch can see. The estimate keeps
  /// its law, but no longer uses `Estimator::directions()`.
  bool reduced_draw = true;
  /// Lets the torch backend evaluate many members in one pass. Turn it off if the loss reads the
  /// parameters other than through LibTorch's operators, such as by `data_ptr()`.
  bool batched = true;
  /// The most members held at once, or 0 to choose by the model's size. It trades memory for speed,
  /// and changes an estimate only by rounding.
  int64_t chunk_size = 0;
  /// A guess of the gradient, which the estimator updates. It rules out the reduced draw.
  std::shared_ptr<Guess> guess{};
  GuessUse guess_use = ControlVariate{};
  /// How many leading dimensions of every parameter index independent problems. The loss then has
  /// their shape, and each problem has its own directions, guess and failures. The caller must
  /// ensure that a problem's loss depends on its own parameters alone.
  int64_t problem_dims = 0;
};

}  // namespace fwdgrad
