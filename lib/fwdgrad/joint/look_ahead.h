// Joint Descent for what does not enter the loss, above all the learning rate. A tuning round tries
// the hyperparameters y, y + d and y - d: from the same state, each trains on the same few batches,
// and scores ln(validation loss) - tau ln(rate). The lowest score wins. The bias tau offsets a
// short look-ahead's liking for small rates.
//
// The paper's own procedure was not available. This one is ours, and no theory covers it.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "fwdgrad/joint/block.h"
#include "fwdgrad/joint/look_ahead_options.h"
#include "fwdgrad/joint/training_step.h"

namespace torch::nn {
class Module;
}  // namespace torch::nn

namespace fwdgrad::optim {

enum class LookAheadMove : uint8_t { kWarmUp, kTrain, kTune };

struct LookAheadStep {
  LookAheadMove move = LookAheadMove::kTrain;
  /// The batch's loss before a training step, or the validation loss of a round's winner. Infinite
  /// if no such loss was finite, and then the weights are as they were.
  double loss = 0;
};

/// Trains a module with your optimiser, and meanwhile tunes its rate and any other hyperparameters:
///
///     optim::LookAheadTuner tuner(*net, adam, {}, {.budget = 4000});
///     while (!tuner.finished()) {
///       tuner.step(draw_training_batch, draw_validation_batch);
///     }
///
/// A rejected candidate leaves no trace in the weights, `.grad`, buffers, optimiser, estimator or
/// global generator, even if the loss throws. For that, the optimiser and any guess must implement
/// `save` and `load`, and a round holds up to three copies of all these.
class LookAheadTuner {
 public:
  /// Draws a batch, and returns its loss as a closure that may be called many times. `seed` is new
  /// for each batch: draw from it for a run that resumes exactly, or ignore it.
  using DrawBatch = std::function<Objective(uint64_t seed)>;

  /// Starts from the rate of the optimiser's first group. The other groups keep their ratio to it,
  /// and no scheduler may set them. `module` and `optimizer` must outlive the tuner.
  LookAheadTuner(torch::nn::Module& module, torch::optim::Optimizer& optimizer,
                 const Hyperparameters& others = {}, const LookAheadOptions& options = {},
                 GradientFeed feed = {});

  /// Takes one iteration, or throws if the run is finished. The validation loss must not be
  /// negative. It is evaluated with the module in `eval()` mode.
  LookAheadStep step(const DrawBatch& training, const DrawBatch& validation);

  /// Whether the budget has no room for another step.
  [[nodiscard]] bool finished() const { return cost_ + 1 > options_.budget; }
  [[nodiscard]] double cost() const { return cost_; }
  [[nodiscard]] double learning_rate() const { return rate_; }
  [[nodiscard]] int64_t iterations() const { return tally_.iterations; }
  [[nodiscard]] const Evaluations& evaluations() const { return tally_.evaluations; }

  /// For `torch::save` and `torch::load`. A file holds the seed, the counts, the hyperparameters,
  /// the optimiser and any estimator, but no other option and not the module. One for other shapes,
  /// names or classes is refused, and changes nothing.
  void save(torch::serialize::OutputArchive& archive) const;
  void load(torch::serialize::InputArchive& archive);

 private:
  struct Setting;
  struct Round;

  LookAheadStep train(const DrawBatch& training);
  LookAheadStep tune(const Round& round, const DrawBatch& training, const DrawBatch& validation);
  [[nodiscard]] std::vector<Setting> candidates(double radius) const;
  double validate(const Objective& objective);
  void adopt(const Setting& setting);
  /// Sets it, within its bounds, in every group.
  void set_rate(double rate);
  [[nodiscard]] double bounded(double rate) const;
  [[nodiscard]] std::vector<at::Tensor> all_tensors() const;
  [[nodiscard]] ArchiveHeader header() const;

  LookAheadOptions options_;
  torch::nn::Module* module_;
  detail::TrainingStep training_;
  detail::Block others_;
  detail::Tally tally_;
  double cost_ = 0;
  double rate_ = 0;
  /// Each group's rate over the first's.
  std::vector<double> shares_;
};

torch::serialize::OutputArchive& operator<<(torch::serialize::OutputArchive& archive,
                                            const LookAheadTuner& tuner);
torch::serialize::InputArchive& operator>>(torch::serialize::InputArchive& archive,
                                           LookAheadTuner& tuner);

}  // namespace fwdgrad::optim
