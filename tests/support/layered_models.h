// Losses that use their weight matrices in each of the ways that the tuned path must follow, or
// must know that it cannot.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "support/testing.h"

namespace fwdgrad::testing {

struct LayeredModel {
  std::vector<at::Tensor> parameters;
  /// Returns a row for each of four examples.
  std::function<at::Tensor()> outputs;
  /// A letter for each parameter: `a` if it always takes offsets, `f` if under ES the reduced draw
  /// does not apply, `l` if only low-rank noise does, and `-` if it never takes any. A capital says
  /// that a lean step forms the noise all the same.
  std::string offsets;

  [[nodiscard]] at::Tensor losses() const { return outputs().flatten(1).sin().mean(1); }
  [[nodiscard]] Objective loss() const {
    return [*this] { return losses().mean(); };
  }
};

const std::vector<std::string>& layered_model_names();

/// Those of them in which every parameter is a layer's weight or bias.
inline const std::vector<std::string> kModelsOfLayersAlone = {
    "products either way round", "tied weights", "two lookups",        "a layer that runs twice",
    "a weight both ways round",  "LoRA",         "packed projections", "convolutions"};

/// In float64. Each call gives the same values.
LayeredModel layered_model(const std::string& name, at::Device device = at::kCPU);

}  // namespace fwdgrad::testing
