// A learning rate for each independent problem.
#pragma once

#include <torch/optim/optimizer.h>

namespace fwdgrad::optim {

/// Takes `optimizer`'s step with its learning rate multiplied by `rates`, and returns what its
/// `step(closure)` does. Give the optimiser a learning rate of 1 to have `rates` as they are.
///
/// `rates` spans the first dimensions of every parameter, as `[20]` or `[20, 5]` does `[20, 5, D]`.
/// The optimiser's move must be proportional to its rate, and its state free of it, as for SGD,
/// momentum, Adam and BFG. The step keeps a copy of the parameters.
at::Tensor step_with_learning_rates(torch::optim::Optimizer& optimizer, const at::Tensor& rates,
                                    const torch::optim::Optimizer::LossClosure& closure = nullptr);

}  // namespace fwdgrad::optim
