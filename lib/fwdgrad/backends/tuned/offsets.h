// Noise on a weight matrix that is never formed. The layer runs once with its plain weight, for all
// members, and each member's noise is added as an offset to the output.
#pragma once

#include <cstddef>
#include <string>

#include "fwdgrad/backends/torch/model.h"
#include "fwdgrad/backends/tuned/layer.h"
#include "fwdgrad/backends/tuned/weight_views.h"

namespace fwdgrad::detail {

/// One call of a layer whose weight takes offsets.
struct OffsetUse {
  const Layer& layer;
  WeightPart part;
  /// How many layers have taken this parameter earlier in the run.
  size_t number;
  const Stacked& input;
  /// The members' noise for the whole parameter, as it was drawn: `[members, ...]`.
  const at::Tensor& noise;
  /// The step of ES, or 1 for a tangent.
  double scale;
};

/// Serves one step. Its places are those in the list of parameters.
class Offsets {
 public:
  virtual ~Offsets() = default;

  /// Why the parameter in `place` has noise of its own size. It is empty if it takes offsets.
  [[nodiscard]] virtual const std::string& dense_reason(size_t place) const = 0;
  [[nodiscard]] bool covers(size_t place) const { return dense_reason(place).empty(); }

  /// Adds the members' offsets to their `outputs`, which are contiguous: `[members, ...]`.
  virtual void add(const OffsetUse& use, const at::Tensor& outputs) = 0;

  /// Returns the members' `noise` in the parameter's shape, because the closure reads it in a way
  /// that offsets cannot follow, through the operator `reader`. Throws a `c10::Error` if the noise
  /// does not decide that.
  virtual at::Tensor form(size_t place, const at::Tensor& noise, const std::string& reader) = 0;

  /// Ends the step's runs. Throws a `c10::Error` if the offsets did not suit one of the runs.
  virtual void verify() const {}
};

/// Returns why a parameter can take no offsets, whatever the closure does, or nothing if it can.
inline std::string unfit_for_offsets(const at::Tensor& parameter) {
  if (parameter.dim() < 2) {
    return "it is not a matrix";
  }
  // An output of 16 bits would round most of an offset away.
  return parameter.element_size() < 4 ? "it has 16 bits" : "";
}

/// Returns why no parameter of `model` can take offsets, or nothing if some may.
inline std::string unfit_for_offsets(const Model& model) {
  if (model.loss_writes_weights) {
    return "the loss writes to a trainable parameter";
  }
  return model.loss_needs_graph ? "the loss takes a gradient of its own" : "";
}

/// Says that the loss reads a parameter through the operator `reader`, and not as a layer's weight.
inline std::string read_through(const std::string& reader) {
  return "the loss reads it through " + reader + " in a way that offsets cannot follow";
}

}  // namespace fwdgrad::detail
