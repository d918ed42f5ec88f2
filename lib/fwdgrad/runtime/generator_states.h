// The global generators, which models draw their dropout masks from.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <mutex>
#include <string_view>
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

  /// Is the same for generators that stand at the same place.
  [[nodiscard]] uint64_t hash() const {
    uint64_t sum = 0;  // A sum does not depend on the order of the devices.
    for (const auto& [generator, state] : states_) {
      sum += std::hash<std::string_view>()(
          {static_cast<const char*>(state.const_data_ptr()), state.nbytes()});
    }
    return sum;
  }

 private:
  std::vector<std::pair<at::Generator, at::Tensor>> states_;
};

}  // namespace fwdgrad::detail
