// Recognises a layer in an operator and its arguments.
#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "fwdgrad/layers/layer.h"
#include "fwdgrad/operators/operator_facts.h"
#include "fwdgrad/trace/weight_views.h"

namespace fwdgrad::detail {

struct LayerCall {
  Layer layer;
  /// Places among the operator's arguments.
  size_t input = 0;
  size_t weight = 1;
  std::optional<size_t> bias{};
  /// Whether the weight's first dimension is the layer's inputs.
  bool inputs_first = false;
  /// Set if the weight is a part of a parameter.
  std::optional<WeightPart> part{};

  /// Returns nothing for any other operator, and for arguments that LibTorch would refuse. Of two
  /// matrices, the weight is the one that `views` knows, or else the right one.
  static std::optional<LayerCall> of(const OperatorFacts& facts,
                                     std::span<const c10::IValue> arguments,
                                     const WeightViews& views);
};

}  // namespace fwdgrad::detail
