// One run, from initial weights to test accuracy, a step at a time.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "apps/mnist_compare/experiments/meter.h"
#include "apps/mnist_compare/experiments/outcome.h"
#include "apps/support/datasets/dataset.h"
#include "apps/support/training/trainer.h"

namespace fwdgrad::apps {

/// What runs have in common. It must outlive them.
struct Experiment {
  const Protocol& protocol;
  const Architecture& architecture;
  /// On the architecture's device.
  const Dataset& data;
  /// How often to measure the test accuracy along a run. It changes no other result.
  int64_t accuracy_points = 0;
  /// The estimates behind each of a run's diagnoses, or 0 for none. Nor does this change a result.
  int64_t diagnosis_samples = 0;
  Sharding sharding{};
};

class Training {
 public:
  Training(const Experiment& experiment, const Run& run);

  [[nodiscard]] bool done() const { return outcome_.diverged || outcome_.steps == steps_; }

  /// Takes the next step. It seeds LibTorch's global generator, for dropout, from the step's
  /// number.
  void step();

  /// Evaluates a run that is done.
  const Outcome& finish();

  [[nodiscard]] const Outcome& outcome() const { return outcome_; }
  [[nodiscard]] const Network& network() const { return trainer_.network(); }

  /// Writes a checkpoint, from which a run goes on to the same bits.
  void save(const std::filesystem::path& path);

  /// Carries on from a checkpoint, if there is one and it is this run's. Call it before any step.
  bool load(const std::filesystem::path& path);
  /// The same from a checkpoint's contents, which another device may have written.
  bool load_bytes(std::string_view bytes);

 private:
  [[nodiscard]] at::Tensor next_batch();
  void add_diagnosis(const at::Tensor& inputs, const at::Tensor& labels);
  void add_to_curves(double loss);
  [[nodiscard]] std::string identity() const;

  Experiment experiment_;
  int64_t steps_;
  /// Comes before the trainer, whose memory it counts.
  Meter meter_;
  Trainer trainer_;
  Outcome outcome_;
  /// This epoch's examples.
  at::Tensor order_;
  /// Since the learning curve's last point.
  double loss_sum_ = 0;
};

}  // namespace fwdgrad::apps
