// Adam, with the defaults of Levi, Nabarro and van der Wilk's FG+Adam: decay rates 0.9 and 0.999,
// bias correction, and 1e-8 added outside the square root.
#pragma once

#include <torch/optim/adam.h>

#include "fwdgrad/optim/checked.h"

namespace fwdgrad::optim {

using AdamOptions = torch::optim::AdamOptions;

/// LibTorch's Adam, with group options kept as given, and saved files checked when they are loaded.
class Adam : public Checked<torch::optim::Adam> {
 public:
  explicit Adam(const std::vector<torch::optim::OptimizerParamGroup>& groups,
                const AdamOptions& defaults = {})
      : Checked("fwdgrad::optim::Adam", groups, defaults) {}
  explicit Adam(std::vector<at::Tensor> parameters, const AdamOptions& defaults = {})
      : Adam({torch::optim::OptimizerParamGroup(std::move(parameters))}, defaults) {}
};

}  // namespace fwdgrad::optim
