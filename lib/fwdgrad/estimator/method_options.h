// A named method as an estimator's options:
//
//     Estimator estimator(*net, method_options("fg+learned", *net, {.population = 4}));
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <vector>

#include "fwdgrad/estimator/named_methods.h"

namespace torch::jit {
struct Module;
}  // namespace torch::jit

namespace torch::nn {
class Module;
}  // namespace torch::nn

namespace fwdgrad {

/// What a method's name leaves open. Set these by name. A method ignores those that it has no use
/// for.
struct MethodSettings {
  int64_t population = 1;
  uint64_t seed = 0;
  /// If it is not set, the first step measures one.
  std::optional<double> sigma{};
  Distribution distribution = Distribution::kGaussian;
  /// Of low-rank noise.
  int64_t rank = 1;
  double damping = GaussNewton{}.damping;
  /// The guess's step size, or 0 for one that is stable on a model of this size.
  double guess_beta = 0;
};

/// What some methods' defaults depend on. A module converts to it, and so does a list of tensors.
struct ModelSize {
  ModelSize(int64_t weight_count, int64_t unit_count) : weights(weight_count), units(unit_count) {}
  /// Counts those of the parameters that require gradients, or all if none does.
  ModelSize(const std::vector<at::Tensor>& parameters);
  ModelSize(std::initializer_list<at::Tensor> parameters) : ModelSize(std::vector(parameters)) {}
  ModelSize(const torch::nn::Module& module);
  ModelSize(const torch::jit::Module& module);

  int64_t weights = 0;
  /// The rows of all weight matrices, which are the layers' outputs with a channel counted once.
  int64_t units = 0;
};

/// Returns the method of this name. Throws, with a list of the names, if there is none.
const NamedMethod& named_method(std::string_view name);

/// Returns the options of the method `name`, with a new guess if it has one. Any of them may be
/// changed before they go to an estimator.
EstimatorOptions method_options(std::string_view name, ModelSize size,
                                const MethodSettings& settings = {});

/// Returns the step size that `method_options` gives the method's guess, or 0 if it has none.
double guess_beta(std::string_view name, ModelSize size, const MethodSettings& settings = {});

}  // namespace fwdgrad
