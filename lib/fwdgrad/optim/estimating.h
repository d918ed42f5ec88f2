// What the optimisers share that make their own estimates, and so take the loss at each step.
#pragma once

#include <torch/nn/module.h>
#include <torch/optim/sgd.h>

#include "fwdgrad/estimator/estimator.h"
#include "fwdgrad/optim/checked.h"

namespace fwdgrad::detail {

template <const std::string_view& kName>
class EstimatingSgd : public CheckedOptimizer<kName, torch::optim::SGD, torch::optim::SGDOptions> {
  using Base = CheckedOptimizer<kName, torch::optim::SGD, torch::optim::SGDOptions>;

 public:
  /// `closure` only returns the loss, and does not call `backward`.
  at::Tensor step(torch::optim::Optimizer::LossClosure closure) override {
    TORCH_CHECK_VALUE(closure, kName, ": step needs a closure that returns the loss.");
    // An Mlp's objective would lose its layers inside another closure.
    const auto* objective = closure.target<Objective>();
    return (objective != nullptr ? descend(*objective) : descend(Objective(std::move(closure))))
        .loss;
  }

  /// As `step`, for any objective, and returns all that was measured.
  Estimate descend(const Objective& objective) {
    TORCH_CHECK_VALUE(
        all_parameters().size() == tensors_, kName,
        ": one estimate spans all parameters, so none can be added after construction.");
    return move_along(estimator_, objective);
  }

  void save(torch::serialize::OutputArchive& archive) const override {
    Base::save(archive);
    torch::serialize::OutputArchive nested(archive.compilation_unit());
    estimator_.save(nested);
    archive.write("fwdgrad_estimator", nested);
  }

  void load(torch::serialize::InputArchive& archive) override {
    header_of(kName, *this).check(archive);
    torch::serialize::InputArchive nested;
    archive.read("fwdgrad_estimator", nested);
    estimator_.load(nested);
    Base::load(archive);
  }

 protected:
  EstimatingSgd(const torch::nn::Module& module, const torch::optim::SGDOptions& options,
                const EstimatorOptions& estimator)
      : Base(module.parameters(), options), estimator_(module, estimator) {}

  EstimatingSgd(std::vector<at::Tensor> parameters, const torch::optim::SGDOptions& options,
                Estimator estimator)
      : Base(std::move(parameters), options), estimator_(std::move(estimator)) {}

  EstimatingSgd(const std::vector<torch::optim::OptimizerParamGroup>& groups,
                const torch::optim::SGDOptions& defaults, const EstimatorOptions& estimator)
      : Base(groups, defaults), estimator_(all_parameters(), estimator) {}

  virtual Estimate move_along(Estimator& estimator, const Objective& objective) = 0;

 private:
  [[nodiscard]] std::vector<at::Tensor> all_parameters() const {
    std::vector<at::Tensor> tensors;
    for (const auto& group : this->param_groups()) {
      tensors.insert(tensors.end(), group.params().begin(), group.params().end());
    }
    return tensors;
  }

  Estimator estimator_;
  size_t tensors_ = all_parameters().size();
};

}  // namespace fwdgrad::detail
