// The global generators, which models draw their dropout masks from.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <mutex>
#include <unordered_set>
#include <utility>
#include <vector>

namespace fwdgrad::detail {

/// Where the generators of the CPU and of some other devices stood when this was made.
class GeneratorStates {
 public:
  explicit GeneratorStates(std::unordered_set<at::Device> devices) {
    devices.emplace(at::kCPU);
    for (const auto device : devices) {
      auto generator = at::globalContext().defaultGenerator(device);
      const std::scoped_lock lock(generator.mutex());
      states_.emplace_back(generator, generator.get_state());
    }
  }

  void restore() const {
    for (auto [generator, state] : states_) {
      const std::scoped_lock lock(generator.mutex());
      generator.set_state(state);
    }
  }

 private:
  std::vector<std::pair<at::Generator, at::Tensor>> states_;
};

}  // namespace fwdgrad::detail
