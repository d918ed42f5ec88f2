// Copies of all that training changes, so that a trial can be undone.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <utility>
#include <vector>

#include "fwdgrad/joint/training_step.h"
#include "fwdgrad/runtime/generator_states.h"

namespace fwdgrad::detail {

/// The values and `.grad` of some tensors.
class TensorCopies {
 public:
  explicit TensorCopies(at::TensorList tensors);

  /// Works in place, so that views and other handles stay valid.
  void restore() const;

 private:
  /// Each tensor and each gradient, with its copy.
  std::vector<std::pair<at::Tensor, at::Tensor>> copies_;
  /// Each leaf, with the gradient that it had, if any.
  std::vector<std::pair<at::Tensor, at::Tensor>> gradients_;
};

/// Some tensors, the global generators of their devices, and an optimiser with its feed.
class Checkpoint {
 public:
  Checkpoint(at::TensorList tensors, const TrainingStep& training);

  /// May be called any number of times.
  void restore() const;

 private:
  TensorCopies tensors_;
  GeneratorStates generators_;
  const TrainingStep* training_;
  /// An archive's bytes. LibTorch's clone of an optimiser's state would share its tensors.
  std::string training_state_;
};

}  // namespace fwdgrad::detail
