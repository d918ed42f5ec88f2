#include "fwdgrad/joint/training_step.h"

#include <ATen/ops/stack.h>
#include <torch/optim/lbfgs.h>
#include <torch/serialize/archive.h>

#include <algorithm>
#include <cmath>
#include <exception>
#include <optional>
#include <span>
#include <typeinfo>
#include <utility>

#include "fwdgrad/joint/closure_optimizer.h"
#include "fwdgrad/joint/foreign_optimizer.h"
#include "fwdgrad/optim/estimating.h"
#include "fwdgrad/optim/momentum.h"

namespace fwdgrad::detail {
namespace {

/// Leaves an optimiser's `step` from inside its closure, before it uses the gradient.
struct AbandonedStep : std::exception {};

/// A loop reads this many values in less time than the operators take to start.
constexpr int64_t kLoopedValues = 2048;

bool all_finite(const at::Tensor& tensor) {
  if (tensor.is_cpu() && tensor.layout() == at::kStrided && tensor.is_contiguous() &&
      tensor.scalar_type() == at::kDouble && tensor.numel() <= kLoopedValues) {
    return std::ranges::all_of(std::span(tensor.const_data_ptr<double>(), tensor.numel()),
                               [](double value) { return std::isfinite(value); });
  }
  // A finite sum settles it in one pass. Any other may have merely overflowed.
  const auto values = tensor.detach();
  return std::isfinite(values.sum().abs().item<double>()) ||
         values.to_dense().isfinite().all().item<bool>();
}

/// Whether each of `tensors` is finite. If so, those on a GPU cost the host one wait in all.
bool each_finite(const std::vector<at::Tensor>& tensors) {
  std::vector<at::Tensor> sums;
  for (const auto& tensor : tensors) {
    if (!tensor.is_cpu()) {
      const auto sum = tensor.detach().sum().isfinite();
      sums.push_back(sums.empty() ? sum : sum.to(sums.front().device()));
    }
  }
  const bool settled = !sums.empty() && at::stack(sums).all().item<bool>();
  return std::ranges::all_of(tensors, [&](const at::Tensor& tensor) {
    return (settled && !tensor.is_cpu()) || all_finite(tensor);
  });
}

bool has_finite_gradients(const torch::optim::Optimizer& optimizer) {
  std::vector<at::Tensor> gradients;
  for (const auto& parameter : parameters_of(optimizer)) {
    if (parameter.grad().defined()) {
      gradients.push_back(parameter.grad());
    }
  }
  return each_finite(gradients);
}

template <typename... Classes>
bool is_one_of(const torch::optim::Optimizer& optimizer) {
  return (... || (dynamic_cast<const Classes*>(&optimizer) != nullptr));
}

std::string class_of(const torch::optim::Optimizer& optimizer) {
  const auto* foreign = dynamic_cast<const ForeignOptimizer*>(&optimizer);
  return foreign != nullptr ? foreign->name() : c10::demangle(typeid(optimizer).name());
}

bool measures_loss(const torch::optim::Optimizer& optimizer) {
  const auto* foreign = dynamic_cast<const ForeignOptimizer*>(&optimizer);
  return foreign != nullptr ? foreign->measures_loss()
                            : is_one_of<optim::EstimatingSGD, optim::ClosureOptimizer>(optimizer);
}

/// A memory of a failed step would repeat it. These optimisers rebuild theirs from nothing.
void forget_failed_step(torch::optim::Optimizer& optimizer) {
  if (auto* foreign = dynamic_cast<ForeignOptimizer*>(&optimizer)) {
    foreign->forget_failed_step();
  } else if (is_one_of<torch::optim::SGD, optim::Momentum, torch::optim::LBFGS>(optimizer)) {
    optimizer.state().clear();
  }
}

/// Puts the weights back when it goes out of scope, unless they were kept.
class WeightGuard {
 public:
  explicit WeightGuard(const torch::optim::Optimizer& optimizer) {
    const at::NoGradGuard no_graph;
    for (const auto& weight : parameters_of(optimizer)) {
      copies_.emplace_back(weight, weight.clone());
    }
  }
  WeightGuard(const WeightGuard&) = delete;
  WeightGuard& operator=(const WeightGuard&) = delete;
  ~WeightGuard() {
    const at::NoGradGuard no_graph;
    for (const auto& [weight, copy] : copies_) {
      weight.copy_(copy);
    }
  }

  /// Returns false, and keeps nothing, if a tensor has ceased to be finite.
  bool keep() {
    std::vector<at::Tensor> weights;
    for (const auto& [weight, copy] : copies_) {
      weights.push_back(weight);
    }
    const bool sound = each_finite(weights) || std::ranges::all_of(copies_, [](const auto& pair) {
                         return all_finite(pair.first) || !all_finite(pair.second);
                       });
    if (sound) {
      copies_.clear();
    }
    return sound;
  }

 private:
  std::vector<std::pair<at::Tensor, at::Tensor>> copies_;
};

}  // namespace

TrainingStep::TrainingStep(std::string_view name, torch::optim::Optimizer& optimizer,
                           optim::GradientFeed feed)
    : name_(name),
      optimizer_(&optimizer),
      feed_(std::move(feed)),
      self_fed_(measures_loss(optimizer)) {
  TORCH_CHECK_VALUE(!self_fed_ || feed_.is_backprop(), name_, ": ", class_of(optimizer),
                    " measures the loss itself, so it takes no feed of gradients.");
}

double TrainingStep::take(const Objective& objective, optim::Evaluations& evaluations) const {
  // A finite gradient can still overflow a weight, and LBFGS can fail after it has moved them.
  WeightGuard guard(*optimizer_);
  const int64_t earlier_gradients = evaluations.gradients;
  double loss = 0;
  if (self_fed_) {
    loss = loss_number(optimizer_->step(objective));
    ++evaluations.gradients;
  } else {
    loss = feed_and_step(objective, evaluations);
  }
  if (loss != kFailedLoss && guard.keep()) {
    return loss;
  }
  const bool stepped =
      self_fed_ || loss != kFailedLoss || evaluations.gradients > earlier_gradients + 1;
  if (stepped) {
    forget_failed_step(*optimizer_);
  }
  optimizer_->zero_grad();
  ++evaluations.failures;
  return kFailedLoss;
}

double TrainingStep::feed_and_step(const Objective& objective,
                                   optim::Evaluations& evaluations) const {
  // LBFGS calls its closure many times, and the other optimisers once.
  std::optional<double> first;
  const auto closure = [&] {
    optimizer_->zero_grad();
    auto loss = feed_.backward(objective);
    ++evaluations.gradients;
    const double number = loss_number(loss);
    if (number == kFailedLoss || !has_finite_gradients(*optimizer_)) {
      throw AbandonedStep();
    }
    first = first.value_or(number);
    return loss;
  };
  try {
    optimizer_->step(std::cref(closure));
  } catch (const AbandonedStep&) {
    return kFailedLoss;
  }
  TORCH_CHECK_VALUE(first, name_, ": the optimiser's step must call its closure, but did not.");
  return first.value_or(kFailedLoss);
}

void TrainingStep::save(torch::serialize::OutputArchive& archive) const {
  archive.write("optimizer_class", c10::IValue(describe()));
  archive.write("optimizer_has_state", c10::IValue(!optimizer_->state().empty()));
  // LBFGS keeps undefined tensors as scratch space, which its own save cannot write.
  for (const auto& [parameter, state] : optimizer_->state()) {
    if (auto* lbfgs = dynamic_cast<torch::optim::LBFGSParamState*>(state.get())) {
      lbfgs->al().reset();
    }
  }
  write_nested(archive, "optimizer", *optimizer_);
  feed_.save(archive);
}

void TrainingStep::load(torch::serialize::InputArchive& archive) const {
  c10::IValue value;
  archive.read("optimizer_class", value);
  TORCH_CHECK_VALUE(value.toStringRef() == describe(), name_, ": the file's optimiser is ",
                    value.toStringRef(), ", but this one is ", describe(), ".");
  torch::serialize::InputArchive nested;
  archive.read("optimizer", nested);
  archive.read("optimizer_has_state", value);
  TORCH_CHECK_VALUE(!value.toBool() || !nested.keys().empty(), name_,
                    ": the optimiser has state but saves none. It must override save and load.");
  feed_.load(archive);

  // LibTorch's load would keep the state of a parameter that had none when it was saved.
  auto replaced = std::exchange(optimizer_->state(), {});
  try {
    optimizer_->load(nested);
  } catch (...) {
    optimizer_->state() = std::move(replaced);
    throw;
  }
}

std::string TrainingStep::describe() const {
  return class_of(*optimizer_) + " " + header_of(name_, *optimizer_).shapes;
}

}  // namespace fwdgrad::detail
