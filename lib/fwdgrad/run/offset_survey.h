// Decides from one plain run which parameters take offsets: those of low-rank noise, or those of
// the reduced draw, which also needs the layers' inputs.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "fwdgrad/layers/layer_use.h"
#include "fwdgrad/layers/weight_matrix.h"
#include "fwdgrad/run/perturbed_loss.h"

namespace fwdgrad::detail {

/// Returns why a parameter can take no offsets, whatever the closure does, or nothing if it can.
std::string unfit_for_offsets(const at::Tensor& parameter);

/// The inputs that the layers of one parameter gave the reduced draw.
struct LayerInputs {
  struct Use {
    LayerUse traced;
    /// Where the use's rows start among all of the parameter's rows, or among all of its indices.
    int64_t first = 0;
    /// How far a later run's input may differ by rounding. It is found when it is first needed.
    mutable at::Tensor tolerance{};
  };

  /// In the order of the run.
  std::vector<Use> uses{};
  /// The totals of all uses, in which an input that several share counts once.
  int64_t rows = 0;
  int64_t indices = 0;
  WeightMatrix matrix{};
};

struct OffsetSurvey {
  /// For each parameter: why it takes no offsets, or else an empty string and its layers' inputs.
  std::vector<std::string> dense_reasons;
  std::vector<LayerInputs> inputs;

  /// Runs the loss once, under an interposer that `prepare` has set up. The offsets are those of
  /// the reduced draw, unless the request's directions have factors.
  static OffsetSurvey of(const PerturbedLoss& loss, const Request& request,
                         const std::function<void(Interposer&)>& prepare);
};

}  // namespace fwdgrad::detail
