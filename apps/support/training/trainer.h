// A run's model, estimator and optimiser.
#pragma once

#include <torch/optim/optimizer.h>

#include <memory>
#include <optional>

#include "apps/support/training/architecture.h"
#include "apps/support/training/settings.h"
#include "fwdgrad/diagnostics/diagnose.h"
#include "fwdgrad/estimator/estimator.h"
#include "fwdgrad/runtime/key.h"

namespace fwdgrad::apps {

/// Decides the initial weights, the order of batches and dropout. It leaves out the method and the
/// rate, so that the runs being compared share all three.
detail::Key shared_key(const Protocol& protocol, const Run& run);

class Trainer {
 public:
  Trainer(const Protocol& protocol, const Run& run, const Architecture& architecture,
          const Sharding& sharding = {});

  /// Takes one training step. For backprop, the estimate holds only the loss.
  Estimate step(const at::Tensor& inputs, const at::Tensor& labels);

  /// Compares estimates on this batch with backprop, and changes nothing. Gives nothing for
  /// backprop itself, or if the gradient is zero or not finite.
  [[nodiscard]] std::optional<Diagnosis> diagnose(const at::Tensor& inputs,
                                                  const at::Tensor& labels, int64_t samples) const;

  void set_learning_rate(double rate);

  [[nodiscard]] const Network& network() const { return network_; }

  /// All that the steps have changed. Load it into a new trainer of the same run.
  void save(torch::serialize::OutputArchive& archive) const;
  void load(torch::serialize::InputArchive& archive);

 private:
  [[nodiscard]] Objective objective_of(const at::Tensor& inputs, const at::Tensor& labels) const;

  Network network_;
  std::unique_ptr<torch::optim::Optimizer> optimizer_;
  std::optional<Estimator> estimator_;
};

}  // namespace fwdgrad::apps
