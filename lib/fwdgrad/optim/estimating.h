// What the optimisers share that make their own estimates, and so take the loss at each step.
#pragma once

#include <torch/nn/module.h>
#include <torch/optim/sgd.h>

#include "fwdgrad/estimator/estimator.h"
#include "fwdgrad/optim/checked.h"

namespace fwdgrad::optim {

/// LibTorch's SGD on an `Estimator` of its own. One estimate spans all the parameter groups, so
/// none can be added later. A saved file includes the estimator.
class EstimatingSGD : public Checked<torch::optim::SGD> {
 public:
  /// `closure` only returns the loss, and does not call `backward`.
  at::Tensor step(LossClosure closure) override {
    return descend(detail::objective_of(name(), std::move(closure))).loss;
  }

  /// As `step`, for any objective, and returns all that was measured.
  Estimate descend(const Objective& objective) {
    refuse_added_parameters();
    return move_along(estimator_, objective);
  }

  void save(torch::serialize::OutputArchive& archive) const override {
    Checked::save(archive);
    write_nested(archive, "fwdgrad_estimator", estimator_);
  }

  void load(torch::serialize::InputArchive& archive) override {
    detail::header_of(name(), *this).check(archive);
    torch::serialize::InputArchive nested;
    archive.read("fwdgrad_estimator", nested);
    estimator_.load(nested);
    Checked::load(archive);
  }

 protected:
  EstimatingSGD(std::string_view name, std::vector<at::Tensor> parameters,
                const torch::optim::SGDOptions& options, Estimator estimator)
      : Checked(name, {torch::optim::OptimizerParamGroup(std::move(parameters))}, options),
        estimator_(std::move(estimator)) {}

  EstimatingSGD(std::string_view name, const std::vector<torch::optim::OptimizerParamGroup>& groups,
                const torch::optim::SGDOptions& defaults, const EstimatorOptions& estimator)
      : Checked(name, groups, defaults), estimator_(detail::parameters_of(*this), estimator) {}

  void refuse_added_parameters() const {
    TORCH_CHECK_VALUE(
        detail::parameters_of(*this).size() == tensors_, name(),
        ": one estimate spans all parameters, so none can be added after construction.");
  }

  [[nodiscard]] Estimator& estimator() { return estimator_; }
  [[nodiscard]] const Estimator& estimator() const { return estimator_; }

  virtual Estimate move_along(Estimator& estimator, const Objective& objective) = 0;

 private:
  Estimator estimator_;
  size_t tensors_ = detail::parameters_of(*this).size();
};

}  // namespace fwdgrad::optim
