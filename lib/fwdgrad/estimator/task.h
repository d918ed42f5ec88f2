// All that one estimate depends on.
#pragma once

#include <vector>

#include "fwdgrad/core/measurer.h"
#include "fwdgrad/core/objective.h"
#include "fwdgrad/distributed/ranks.h"
#include "fwdgrad/estimator/estimate.h"
#include "fwdgrad/estimator/parts.h"
#include "fwdgrad/runtime/key.h"
#include "fwdgrad/trace/loss_runner.h"

namespace fwdgrad {

class Estimator;

namespace detail {

struct Task {
  EstimatorOptions options;
  Parts parts;
  /// Those that are trainable.
  std::vector<at::Tensor> parameters;
  Layout weights;
  std::shared_ptr<Model> model;
  /// The source of this step's randomness.
  Key key;

  /// If these are set the step is lean: it holds one member at a time, and moves the weights
  /// itself.
  std::shared_ptr<const LeanRates> rates{};
  /// Null if the losses come from outside.
  const Closure* loss = nullptr;
  /// Null unless the objective shows them.
  const PerceptronBatch* perceptron = nullptr;
  const Readout* readout = nullptr;
  Ranks ranks{};

  /// The directions, if they were drawn when candidates were asked for.
  std::shared_ptr<const Directions> drawn{};
  /// Whether the estimate must leave no trace in the guess, the noise, the buffers or the global
  /// generators.
  bool rehearsal = false;
  /// Whether `Estimator::directions` has been called at this step.
  bool directions_asked = false;

  /// Whether the probe was given no sigma. It then holds `chosen_sigma`.
  bool chooses_sigma = false;
  ChosenSigma chosen_sigma{};

  /// The estimator's next step. The objective must outlive it.
  static Task of(const Estimator& estimator);
  static Task of(const Estimator& estimator, const Objective& objective);
  void set_objective(const Objective& objective);

  [[nodiscard]] LeanRate rate_of(size_t place) const {
    return rates->at(parameters[place].unsafeGetTensorImpl());
  }

  /// Returns this step's directions for the variables of `layout`.
  [[nodiscard]] std::shared_ptr<const Directions> draw(const Layout& layout) const;

  /// Asks for the probe's measurement along `directions`.
  [[nodiscard]] Request request(std::shared_ptr<const Directions> directions) const;

  /// The distance over which the probe takes differences of the loss, or 0 for `Dual`.
  [[nodiscard]] double span() const { return stencil_of(options.probe).span; }

  /// Returns what `step` makes of a runner of the loss. If the loss turns out to have other habits
  /// than the runner assumed, `step` starts again.
  template <typename Step>
  [[nodiscard]] auto with_runner(const Step& step) const {
    StepRestarts restarts;
    while (true) {
      try {
        LossRunner runner(runner_setting(restarts));
        return step(runner);
      } catch (const std::exception&) {
        if (!std::exchange(restarts.wanted, false)) {
          throw;
        }
      }
    }
  }
  [[nodiscard]] LossRunner::Setting runner_setting(StepRestarts& restarts) const;

  /// Returns what `Estimate::unresolved` needs.
  [[nodiscard]] Resolution resolution() const;
};

}  // namespace detail
}  // namespace fwdgrad
