#include "apps/support/hardware.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <fmt/format.h>
#include <torch/cuda.h>

#include <algorithm>
#include <stdexcept>

#include "apps/support/flags.h"
#include "apps/support/neighbours.h"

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
  // cuDNN would round a convolution's weights to 10 bits for FG and backprop but not for ES, and
  // would sum in any order, so that a resumed run took another course.
  at::globalContext().setAllowTF32CuDNN(false);
  at::globalContext().setDeterministicCuDNN(true);
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(index)};
}

c10::Device Hardware::acquire(Communicator& ranks, int usual_threads) {
  if (ranks.size() == 1) {
    threads = threads == 0 ? usual_threads : threads;
    return acquire();
  }
  const Neighbours neighbours = find_neighbours(ranks);
  const int most = std::stoi(
      ranks.broadcast(std::to_string(usual_threads > 0 ? usual_threads : at::get_num_threads())));
  threads = threads == 0 ? std::min(most, neighbours.cores_each) : threads;
  const c10::Device first = acquire();
  if (device != "cuda") {
    return first;
  }
  const int count = static_cast<unsigned char>(torch::cuda::device_count());
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(neighbours.place % count)};
}

void add_hardware_flags(CLI::App& app, Hardware& hardware) {
  const auto check = [](const std::string& text) -> std::string {
    const bool numbered =
        text.starts_with("cuda:") && whole_number(0, 9999)(text.substr(5)).empty();
    if (numbered || text == "auto" || text == "cpu" || text == "cuda") {
      return {};
    }
    return fmt::format("must be auto, cpu, cuda or cuda:N, but is {:?}", text);
  };
  app.add_option("--device", hardware.device, "auto takes a GPU if there is one")
      ->check(check)
      ->type_name("auto|cpu|cuda[:N]")
      ->capture_default_str();
  add_number(app, "--threads", hardware.threads, whole_number(0, 1024),
             "CPU threads; 0 for one per core");
}

}  // namespace fwdgrad::apps
