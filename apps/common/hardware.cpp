#include "common/hardware.h"

#include <ATen/Parallel.h>
#include <fmt/format.h>
#include <torch/cuda.h>

#include <stdexcept>

namespace fwdgrad::apps {

c10::Device Hardware::acquire() {
  if (threads > 0) {
    at::set_num_threads(threads);
  }
  threads = at::get_num_threads();

  if (device == "auto") {
    device = torch::cuda::is_available() ? "cuda" : "cpu";
  }
  if (device == "cpu") {
    return c10::kCPU;
  }
  const int index = device == "cuda" ? 0 : std::stoi(device.substr(device.find(':') + 1));
  const int count = static_cast<unsigned char>(torch::cuda::device_count());
  if (index >= count) {
    throw std::runtime_error(fmt::format(
        "there is no device {}: this LibTorch sees {} CUDA devices. Use --device cpu, or a "
        "LibTorch with CUDA on a machine with a GPU",
        device, count));
  }
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(index)};
}

}  // namespace fwdgrad::apps
