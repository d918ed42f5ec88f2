// Gradient descent: x' = x - lr g (Eq. 20).
#pragma once

#include <torch/optim/sgd.h>

#include "fwdgrad/optim/checked.h"

namespace fwdgrad::optim {

using SGDOptions = torch::optim::SGDOptions;

/// LibTorch's SGD, with group options kept as given, and saved files checked when they are loaded.
class SGD : public Checked<torch::optim::SGD> {
 public:
  SGD(const std::vector<torch::optim::OptimizerParamGroup>& groups, const SGDOptions& defaults)
      : Checked("fwdgrad::optim::SGD", groups, defaults) {}
  SGD(std::vector<at::Tensor> parameters, const SGDOptions& defaults)
      : SGD({torch::optim::OptimizerParamGroup(std::move(parameters))}, defaults) {}
};

}  // namespace fwdgrad::optim
