#include "fwdgrad/guesses/backprop.h"

#include <torch/csrc/autograd/autograd.h>

namespace fwdgrad::detail {

std::vector<at::Tensor> gradients_where_reached(const at::Tensor& loss, at::TensorList tensors) {
  return loss.requires_grad()
             ? torch::autograd::grad({loss}, tensors.vec(), {}, {}, false, /*allow_unused=*/true)
             : std::vector<at::Tensor>(tensors.size());
}

TrueGradient backpropagate(const GuessContext& context, const char* caller) {
  const at::AutoGradMode with_graph(true);
  const auto x = context.position.detach().requires_grad_();
  const auto loss = context.loss_at(x);
  const auto gradient = gradients_where_reached(loss.sum(), x).front();
  TORCH_CHECK_VALUE(gradient.defined(), caller,
                    ": backpropagation finds no way from the loss to a parameter. Without one, "
                    "only what learns from slopes can work.");
  return {.loss = loss.detach(), .gradient = gradient};
}

std::vector<at::Tensor> backpropagate(const at::Tensor& loss, at::TensorList tensors) {
  auto gradients = gradients_where_reached(loss, tensors);
  for (size_t i = 0; i < tensors.size(); ++i) {
    gradients[i] =
        gradients[i].defined() ? gradients[i].to_dense() : tensors[i].new_zeros(tensors[i].sizes());
  }
  return gradients;
}

}  // namespace fwdgrad::detail
