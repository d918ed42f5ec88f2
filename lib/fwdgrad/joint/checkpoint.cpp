#include "fwdgrad/joint/checkpoint.h"

#include <torch/serialize/archive.h>

#include <sstream>
#include <unordered_set>

namespace fwdgrad::detail {
namespace {

std::unordered_set<at::Device> devices_of(at::TensorList tensors) {
  std::unordered_set<at::Device> devices;
  for (const auto& tensor : tensors) {
    devices.insert(tensor.device());
  }
  return devices;
}

}  // namespace

TensorCopies::TensorCopies(at::TensorList tensors) {
  for (const auto& tensor : tensors) {
    copies_.emplace_back(tensor, tensor.detach().clone());
    if (tensor.is_leaf()) {
      gradients_.emplace_back(tensor, tensor.grad());
      if (tensor.grad().defined()) {
        copies_.emplace_back(tensor.grad(), tensor.grad().detach().clone());
      }
    }
  }
}

void TensorCopies::restore() const {
  const at::NoGradGuard no_graph;
  for (const auto& [tensor, copy] : copies_) {
    tensor.copy_(copy);
  }
  for (const auto& [leaf, gradient] : gradients_) {
    leaf.mutable_grad() = gradient;
  }
}

Checkpoint::Checkpoint(at::TensorList tensors, const TrainingStep& training)
    : tensors_(tensors), generators_(devices_of(tensors)), training_(&training) {
  torch::serialize::OutputArchive archive;
  training.save(archive);
  std::ostringstream bytes;
  archive.save_to(bytes);
  training_state_ = std::move(bytes).str();
}

void Checkpoint::restore() const {
  tensors_.restore();
  generators_.restore();
  torch::serialize::InputArchive archive;
  archive.load_from(training_state_.data(), training_state_.size());
  training_->load(archive);
}

}  // namespace fwdgrad::detail
