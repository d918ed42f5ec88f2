// Presents a torch.optim.Optimizer to the joint methods as one of LibTorch's.
#pragma once

#include <memory>
#include <string>

#include "fwdgrad/joint/foreign_optimizer.h"
#include "python/native/casters.h"

namespace fwdgrad::python {

/// Its groups hold the same tensors as Python's, and their rates are read from and written to
/// Python's.
class Trainer final : public detail::ForeignOptimizer {
 public:
  Trainer(const py::object& optimizer, bool measures_loss, bool rebuilds_state);

  at::Tensor step(LossClosure closure) override;
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

  [[nodiscard]] std::string name() const override { return name_; }
  [[nodiscard]] bool measures_loss() const override { return measures_loss_; }
  void forget_failed_step() override;

 private:
  std::shared_ptr<py::object> optimizer_;
  std::string name_;
  bool measures_loss_;
  bool rebuilds_state_;
};

}  // namespace fwdgrad::python
