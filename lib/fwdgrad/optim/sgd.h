// Gradient descent: x' = x - lr g (Eq. 20).
#pragma once

#include <torch/optim/sgd.h>

#include "fwdgrad/optim/checked.h"

namespace fwdgrad::optim {

using SGDOptions = torch::optim::SGDOptions;

/// LibTorch's SGD, with group options kept as given, and saved files checked when they are loaded.
class SGD : public detail::CheckedOptimizer<SGD, torch::optim::SGD, SGDOptions> {
 public:
  static constexpr std::string_view kName = "fwdgrad::optim::SGD";

  using CheckedOptimizer::CheckedOptimizer;
};

}  // namespace fwdgrad::optim
