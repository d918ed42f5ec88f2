// Variables that have values but no gradient.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace fwdgrad {
namespace detail {
class Block;
}  // namespace detail

/// What a search moves: the value, or its natural logarithm. Its radii are in those units.
enum class Scale : uint8_t { kLinear, kLog };

/// Set these by name.
struct Hyperparameter {
  std::string name{};
  /// Where it starts. A log scale may change the last bit.
  double value = 0;
  /// It never leaves these, even on trial. On a log scale both must be finite and positive.
  double low = -std::numeric_limits<double>::infinity();
  double high = std::numeric_limits<double>::infinity();
  Scale scale = Scale::kLinear;
  /// If set, it is given the first value and every later one, to pass on to a module or optimiser.
  std::function<void(double)> apply{};
};

/// A handle, like a tensor: copies share their values, so a loss sees what an optimiser is trying.
///
///     Hyperparameters tuned{{.name = "decay", .value = 0.1, .low = 0, .high = 1}};
///     const auto loss = [&] { return error() + tuned["decay"] * penalty(); };
class Hyperparameters {
 public:
  explicit Hyperparameters(std::vector<Hyperparameter> list);
  Hyperparameters(std::initializer_list<Hyperparameter> list)
      : Hyperparameters(std::vector(list)) {}

  /// Returns the present value. Throws if there is none of that name.
  [[nodiscard]] double operator[](std::string_view name) const;

  /// In the order given, each with its present value.
  [[nodiscard]] const std::vector<Hyperparameter>& all() const { return *list_; }

 private:
  friend class Tunables;
  friend class detail::Block;

  /// Sets the values from the coordinates, and applies them.
  void publish() const;

  std::shared_ptr<std::vector<Hyperparameter>> list_;
  /// Each value on its own scale: float64, `[hyperparameters]`.
  at::Tensor coordinates_;
};

/// What a search tunes. `Hyperparameters` convert to it, and so do real floating-point tensors.
class Tunables {
 public:
  Tunables(std::vector<at::Tensor> tensors) : tensors_(std::move(tensors)) {}
  Tunables(std::initializer_list<at::Tensor> tensors) : tensors_(tensors) {}
  Tunables(const Hyperparameters& named) : tensors_{named.coordinates_}, named_(named) {}

 private:
  friend class detail::Block;

  std::vector<at::Tensor> tensors_;
  std::optional<Hyperparameters> named_;
};

namespace detail {

/// Returns `value` on the scale of `hyperparameter`.
double coordinate_of(const Hyperparameter& hyperparameter, double value);

}  // namespace detail
}  // namespace fwdgrad
