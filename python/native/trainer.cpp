#include "python/native/trainer.h"

#include <exception>
#include <stdexcept>

#include "python/native/calls.h"
#include "python/native/state.h"

namespace fwdgrad::python {
namespace {

/// Looks its group up each time, because `load_state_dict` replaces an optimiser's groups.
class GroupRate : public torch::optim::OptimizerCloneableOptions<GroupRate> {
 public:
  GroupRate() = default;
  GroupRate(std::shared_ptr<py::object> optimizer, size_t group)
      : optimizer_(std::move(optimizer)), group_(group) {}

  [[nodiscard]] double get_lr() const override {
    const py::gil_scoped_acquire gil;
    return group()["lr"].cast<double>();
  }

  void set_lr(double rate) override {
    const py::gil_scoped_acquire gil;
    group()["lr"] = rate;
  }

 private:
  [[nodiscard]] py::dict group() const {
    return optimizer_->attr("param_groups").cast<py::list>()[group_];
  }

  std::shared_ptr<py::object> optimizer_;
  size_t group_ = 0;
};

}  // namespace

Trainer::Trainer(const py::object& optimizer, bool measures_loss, bool rebuilds_state)
    : ForeignOptimizer(std::vector<torch::optim::OptimizerParamGroup>{},
                       std::make_unique<GroupRate>()),
      optimizer_(shared(optimizer)),
      name_(class_name(optimizer)),
      measures_loss_(measures_loss),
      rebuilds_state_(rebuilds_state) {
  for (const py::handle group : optimizer.attr("param_groups")) {
    param_groups_.emplace_back(group["params"].cast<std::vector<at::Tensor>>(),
                               std::make_unique<GroupRate>(optimizer_, param_groups_.size()));
  }
}

at::Tensor Trainer::step(LossClosure closure) {
  // A joint method leaves a step by throwing from the closure, and must get its own exception back.
  // An optimiser that measures the loss is not left that way, and may recover from an error.
  std::exception_ptr thrown;
  const Loan<at::Tensor> loan(
      [&] {
        try {
          return closure();
        } catch (...) {
          if (measures_loss_) {
            throw;
          }
          thrown = std::current_exception();
          throw std::runtime_error("fwdgrad: this step is abandoned.");
        }
      },
      "an optimiser's closure is valid only during its step.");
  const py::gil_scoped_acquire gil;
  try {
    const auto loss = optimizer_->attr("step")(py::cpp_function(loan.function(), ReleasesGil()));
    return measures_loss_ ? loss.cast<at::Tensor>() : at::Tensor();
  } catch (const py::error_already_set&) {
    if (!thrown) {
      throw;
    }
  }
  std::rethrow_exception(thrown);
}

void Trainer::save(torch::serialize::OutputArchive& archive) const {
  const py::gil_scoped_acquire gil;
  write_python_state(archive, optimizer_->attr("state_dict")());
}

void Trainer::load(torch::serialize::InputArchive& archive) {
  const py::gil_scoped_acquire gil;
  optimizer_->attr("load_state_dict")(read_python_state(archive));
}

void Trainer::forget_failed_step() {
  if (rebuilds_state_) {
    const py::gil_scoped_acquire gil;
    optimizer_->attr("state").attr("clear")();
  }
}

}  // namespace fwdgrad::python
