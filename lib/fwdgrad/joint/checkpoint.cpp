#include "fwdgrad/joint/checkpoint.h"

#include <ATen/Context.h>
#include <torch/serialize/archive.h>

#include <mutex>
#include <sstream>
#include <unordered_set>

namespace fwdgrad::detail {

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
    : tensors_(tensors), training_(&training) {
  std::unordered_set<at::Device> devices{at::kCPU};
  for (const auto& tensor : tensors) {
    devices.insert(tensor.device());
  }
  for (const auto device : devices) {
    auto generator = at::globalContext().defaultGenerator(device);
    const std::scoped_lock lock(generator.mutex());
    generators_.emplace_back(generator, generator.get_state());
  }

  torch::serialize::OutputArchive archive;
  training.save(archive);
  std::ostringstream bytes;
  archive.save_to(bytes);
  training_state_ = std::move(bytes).str();
}

void Checkpoint::restore() const {
  tensors_.restore();
  for (auto [generator, state] : generators_) {
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(state);
  }
  torch::serialize::InputArchive archive;
  archive.load_from(training_state_.data(), training_state_.size());
  training_->load(archive);
}

}  // namespace fwdgrad::detail
