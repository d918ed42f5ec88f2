// The instrument for losses that were computed outside the library.
#pragma once

#include <memory>
#include <optional>

#include "fwdgrad/core/generator_states.h"
#include "fwdgrad/estimator/instrument.h"

namespace fwdgrad::detail {

/// What `Candidates` stands for.
struct Asked {
  Task task;
  uint64_t step;
  Stencil stencil = stencil_of(task.options.probe);
  std::unique_ptr<Directions> directions = task.sampler.directions(task.weights());
  /// A copy of the parameters.
  std::vector<at::Tensor> centre{};
  /// Tells the estimator that asked from all others.
  std::shared_ptr<const void> asker{};
  /// As the first call of `Candidates::evaluate` found them.
  mutable std::optional<GeneratorStates> generators{};

  /// The candidates other than the centre.
  [[nodiscard]] int64_t perturbed() const {
    return std::ssize(stencil.steps) * task.sampler.population;
  }
  [[nodiscard]] int64_t size() const { return perturbed() + (stencil.centred ? 1 : 0); }
};

/// Throws unless losses alone are enough for the task.
std::shared_ptr<const Asked> ask(const Task& task, uint64_t step,
                                 std::shared_ptr<const void> asker);

class ToldInstrument final : public Instrument {
 public:
  /// Throws unless there is one of `losses` for each candidate.
  ToldInstrument(const Asked& asked, const at::Tensor& losses);

  Measurement measure_population(bool with_sums) override;
  Measurement measure(const Directions& directions, const Stencil& stencil,
                      const Adder& add) override;

 protected:
  GuessContext view() override;
  at::Tensor loss_at(const at::Tensor& position) override;

 private:
  const Asked& asked_;
  at::Tensor losses_;
};

}  // namespace fwdgrad::detail
