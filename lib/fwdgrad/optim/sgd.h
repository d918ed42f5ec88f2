// Gradient descent: x' = x - lr g (Eq. 20).
#pragma once

#include <torch/optim/sgd.h>

#include "fwdgrad/optim/checked.h"

namespace fwdgrad::detail {
inline constexpr std::string_view kSgdName = "fwdgrad::optim::SGD";
}  // namespace fwdgrad::detail

namespace fwdgrad::optim {

using SGDOptions = torch::optim::SGDOptions;

/// LibTorch's SGD, with group options kept as given, and saved files checked when they are loaded.
class SGD : public detail::CheckedOptimizer<detail::kSgdName, torch::optim::SGD, SGDOptions> {
 public:
  using CheckedOptimizer::CheckedOptimizer;
};

}  // namespace fwdgrad::optim
