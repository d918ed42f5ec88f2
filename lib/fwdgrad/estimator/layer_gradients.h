// Turns the gradients in the layers' outputs into those in their weights and biases.
#pragma once

#include <vector>

#include "fwdgrad/estimator/gradient_writer.h"
#include "fwdgrad/estimator/layer_plan.h"

namespace fwdgrad::detail {

/// Takes each use's input in turn, and writes a weight's gradient once it has had the input of the
/// weight's last use. So a lean step can move the weights during a run.
class LayerGradients {
 public:
  /// `deltas` has the gradient of each problem's loss in each use's output. The parameters in
  /// `left_out` get their gradients elsewhere.
  LayerGradients(const Task& task, const LayerPlan& plan, const std::vector<LazyTensor>& deltas,
                 const std::vector<size_t>& left_out, GradientWriter& writer);

  /// `inactive` marks the outputs that a ReLU turns off, or is undefined. A use that has already
  /// been taken is ignored, since the runner may repeat a run.
  void take(size_t number, const at::Tensor& input, const at::Tensor& inactive);

  /// Writes the gradients of the biases.
  void finish();

 private:
  struct Term {
    const LayerUse* use;
    at::Tensor input;
    at::Tensor delta;
  };
  /// Of one parameter.
  struct Pending {
    size_t uses = 0;
    std::vector<Term> terms{};
    at::Tensor as_bias{};
    bool left_out = false;
  };

  void write_weight(size_t place);

  const Task& task_;
  const LayerPlan& plan_;
  const std::vector<LazyTensor>& deltas_;
  GradientWriter& writer_;
  std::vector<Pending> pending_;
  size_t next_ = 0;
  /// The input of the latest linear layer, and what whitening made of the latest input.
  at::Tensor latest_input_;
  at::Tensor whitened_;
};

}  // namespace fwdgrad::detail
