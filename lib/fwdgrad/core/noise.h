// A noise decides the directions along which a step measures the loss. docs/adding-a-method.md
// shows how to write one.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "fwdgrad/core/directions.h"
#include "fwdgrad/core/readings.h"
#include "fwdgrad/theory/distribution.h"

namespace fwdgrad {

/// What a noise is asked to draw.
struct DrawContext {
  /// The tensors to perturb: the trainable parameters, or the outputs of the layers.
  Layout layout;
  int64_t population = 1;
  /// The source of all the draw's randomness. It follows from the estimator's seed and step.
  uint64_t key = 0;

  /// Returns this context with another key, for a second draw that is independent of the first.
  [[nodiscard]] DrawContext fork(uint64_t label) const;
};

/// What a noise promises, and what it cannot do. It is always safe to promise nothing.
struct NoiseTraits {
  /// With the mean of slopes as its rule, the estimate's mean is the gradient. That holds if the
  /// directions have the identity as their covariance, or if `Directions::rescale` undoes theirs.
  bool unbiased = false;
  /// Reordering the D coordinates, or changing their signs, leaves the directions' law as it is.
  /// `Projection` is unbiased only then.
  bool symmetric = false;
  /// If set, `draw` returns `draw_standard` of this distribution and `rank`, untouched. The
  /// variance can then be predicted, and `split_batch` can take the noise.
  std::optional<Distribution> distribution{};
  int64_t rank = 0;
  /// It cannot perturb activations.
  bool weights_only = false;
  /// It leans towards its own idea of the gradient, so it takes neither a guess nor `Projection`.
  bool follows_gradient = false;
};

/// Derive from this, and set `EstimatorOptions::noise`, to perturb with noise of your own.
class Noise {
 public:
  virtual ~Noise() = default;

  /// Returns one step's directions, with finite values. They are drawn again in pieces, and on
  /// other ranks, so they must depend only on the context and this noise's state. `draw_standard`
  /// and `transformed` ensure that. The result may outlive an `update`, so it must hold copies of
  /// what it uses.
  [[nodiscard]] virtual std::shared_ptr<const Directions> draw(
      const DrawContext& context) const = 0;

  [[nodiscard]] virtual NoiseTraits traits() const { return {}; }

  /// Stands in errors and saved files. By default it is the name of the class.
  [[nodiscard]] virtual std::string name() const;

  /// For `diagnose`: the variance of the mean of slopes along directions that this noise has drawn,
  /// if the weights' gradient is `gradient`, `[..., D]`. By default it is not known.
  [[nodiscard]] virtual std::optional<double> variance(const Directions& /*directions*/,
                                                       const at::Tensor& /*gradient*/) const {
    return std::nullopt;
  }
};

/// What a step showed. It is the same on every rank.
struct NoiseFeedback {
  Readings readings;
  /// What the rule made of the readings: `[..., S]`.
  at::Tensor coefficients;
  /// The estimate of the gradient in the perturbed tensors, before any guess is used: `[..., D]`.
  at::Tensor estimate;
};

/// A noise that changes from step to step. One serves one estimator, which saves its state.
class LearningNoise : public Noise {
 public:
  /// Ends each estimate that drew directions, except those of `diagnose`. If it or the rest of the
  /// step throws, the state from before is put back.
  virtual void update(const NoiseFeedback& feedback) = 0;

  /// Returns all that `update` changes. A tensor may be undefined.
  [[nodiscard]] virtual std::vector<at::Tensor> state() const = 0;
  /// Takes back what `state` returned, from a file. The tensors may be on another device.
  virtual void set_state(std::vector<at::Tensor> state) = 0;
};

}  // namespace fwdgrad
