// Adam, with the defaults of Levi, Nabarro and van der Wilk's FG+Adam: decay rates 0.9 and 0.999,
// bias correction, and 1e-8 added outside the square root.
#pragma once

#include <torch/optim/adam.h>

#include "fwdgrad/optim/checked.h"

namespace fwdgrad::detail {
inline constexpr std::string_view kAdamName = "fwdgrad::optim::Adam";
}  // namespace fwdgrad::detail

namespace fwdgrad::optim {

using AdamOptions = torch::optim::AdamOptions;

/// LibTorch's Adam, with group options kept as given, and saved files checked when they are loaded.
class Adam : public detail::CheckedOptimizer<detail::kAdamName, torch::optim::Adam, AdamOptions> {
 public:
  explicit Adam(const std::vector<torch::optim::OptimizerParamGroup>& groups,
                const AdamOptions& defaults = {})
      : CheckedOptimizer(groups, defaults) {}
  explicit Adam(std::vector<at::Tensor> parameters, const AdamOptions& defaults = {})
      : CheckedOptimizer(std::move(parameters), defaults) {}
};

}  // namespace fwdgrad::optim
