// A device that is not the CPU, on a machine that has only a CPU.
//
// To LibTorch and to fwdgrad it is an accelerator, so both take the paths that they take on a GPU.
// It computes with the CPU's kernels. As CUDA does, it refuses an operator that also has a tensor
// on the CPU, unless that is a scalar. It shows nothing about CUDA's own kernels.
#pragma once

#include <c10/core/Device.h>

#include <string>
#include <vector>

namespace fwdgrad::testing {

/// The first call adds the device to LibTorch, and must come before any backward pass.
c10::Device simulated_device();

/// The operators since the last call that would have made the host wait for a GPU: blocking copies
/// to or from the CPU, and those that read values there.
std::vector<std::string> take_waits();

/// The operators since the last call that would have launched work on a GPU: every one that reached
/// the device, copies included, but no view or allocation. A tensor of noise arrives here by one
/// copy, which stands for the kernel that draws it on a GPU.
std::vector<std::string> take_launches();

}  // namespace fwdgrad::testing
