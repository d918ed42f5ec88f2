// Copies of a list of tensors.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace fwdgrad {

/// Gives each tensor memory of its own. One that is undefined stays so.
inline std::vector<at::Tensor> copies_of(std::vector<at::Tensor> tensors) {
  for (auto& tensor : tensors) {
    tensor = tensor.defined() ? tensor.clone() : tensor;
  }
  return tensors;
}

}  // namespace fwdgrad
