// A run's model, estimator and optimiser.
#pragma once

#include <torch/optim/optimizer.h>

#include <memory>
#include <optional>

#include "fwdgrad/core/key.h"
#include "fwdgrad/estimator/estimator.h"
#include "fwdgrad/experiments/settings.h"
#include "fwdgrad/objectives/mlp.h"

namespace fwdgrad::detail {

/// Decides the initial weights and the order of batches. It leaves out the method and the rate, so
/// that the runs being compared share both.
Key shared_key(const Protocol& protocol, const Run& run);

class Trainer {
 public:
  Trainer(const Protocol& protocol, const Run& run, int64_t inputs, int64_t classes,
          at::Device device);

  /// Takes one training step. For backprop, the estimate holds only the loss.
  Estimate step(const at::Tensor& inputs, const at::Tensor& labels);

  [[nodiscard]] const Mlp& model() const { return model_; }

 private:
  Mlp model_;
  std::unique_ptr<torch::optim::Optimizer> optimizer_;
  std::optional<Estimator> estimator_;
};

}  // namespace fwdgrad::detail
