#include "fwdgrad/guesses/stored.h"

#include <cmath>

namespace fwdgrad {

StoredGuess::StoredGuess(std::string name, size_t tensors, double beta, double max_beta)
    : name_(std::move(name)), state_(tensors), beta_(beta) {
  TORCH_CHECK_VALUE(
      std::isfinite(beta) && beta > 0 && beta <= max_beta, name_, ": beta must be above 0 and ",
      std::isinf(max_beta) ? "finite" : c10::str("at most ", max_beta), ", but is ", beta, ".");
}

at::Tensor StoredGuess::state(size_t index, at::IntArrayRef shape, const at::Tensor& like) const {
  const auto& tensor = state_.at(index);
  if (!tensor.defined()) {
    return like.new_zeros(shape);
  }
  TORCH_CHECK_VALUE(tensor.sizes() == shape, name_, ": its state has shape ", tensor.sizes(),
                    ", but these parameters need ", shape,
                    ". Another model, or other trainable parameters, need a new guess.");
  return tensor.to(like);
}

void StoredGuess::save(torch::serialize::OutputArchive& archive) const {
  ArchiveHeader{.name = name_}.write(archive);
  write_state(archive, state_);
}

void StoredGuess::load(torch::serialize::InputArchive& archive) {
  ArchiveHeader{.name = name_}.check(archive);
  auto loaded = read_state(archive, state_.size());
  for (size_t i = 0; i < state_.size(); ++i) {
    TORCH_CHECK_VALUE(
        !loaded[i].defined() || !state_[i].defined() || loaded[i].sizes() == state_[i].sizes(),
        name_, ": the file is for a state of shape ", loaded[i].sizes(), ", but this one has ",
        state_[i].sizes(), ".");
  }
  state_ = std::move(loaded);
}

}  // namespace fwdgrad
