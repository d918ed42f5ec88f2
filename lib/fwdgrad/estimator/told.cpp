#include "fwdgrad/estimator/told.h"

#include <ATen/TensorOperators.h>

namespace fwdgrad::detail {
namespace {

at::Tensor refuse_more_losses(const at::Tensor& /*position*/) {
  TORCH_CHECK_VALUE(false,
                    "fwdgrad::Estimator::tell: the guess needs the loss at other weights than the "
                    "candidates'. Use `backward` with a closure.");
}

class ToldMeasurer final : public Measurer {
 public:
  /// `losses` are in the candidates' order.
  ToldMeasurer(Request request, at::Tensor losses)
      : Measurer(std::move(request)), losses_(std::move(losses)) {}

  Measurement measure(Members members, bool with_sums) override {
    const Stencil& stencil = request().stencil;
    const auto perturbed = losses_.slice(0, 0, members.count * std::ssize(stencil.steps));
    Measurement result{
        .loss = stencil.centred ? losses_[-1] : usable(perturbed).sum(0) / count_usable(perturbed),
        .losses = perturbed.unflatten(0, {members.count, -1}).transpose(0, 1)};
    // A slope too large for the parameters' dtype is a failure too.
    result.slopes = differences(result.losses, result.loss, stencil)
                        .to(request().directions->layout().working_dtype());
    if (with_sums) {
      result.sums = combine(members, result.slopes);
    }
    return result;
  }

 private:
  at::Tensor losses_;
};

class ToldVariables final : public Variables {
 public:
  ToldVariables(const Asked& asked, at::Tensor losses)
      : asked_(asked), losses_(std::move(losses)) {}

  [[nodiscard]] const Layout& layout() const override { return asked_.task.weights; }

  GuessContext context() override {
    return {.position = layout().join(asked_.centre), .loss_at = refuse_more_losses};
  }

  std::unique_ptr<Measurer> measurer(Request request) override {
    return std::make_unique<ToldMeasurer>(std::move(request), losses_);
  }

  void finish(const WeightedSum& sum, GradientWriter& writer, Estimate& /*estimate*/) override {
    writer.write(sum.gradients);
  }

  [[nodiscard]] PaddingRows padding() const override { return asked_.calls.padding; }

 private:
  const Asked& asked_;
  at::Tensor losses_;
};

}  // namespace

int64_t Asked::count_writes() const {
  int64_t count = 0;
  for (const auto& parameter : task.parameters) {
    count += parameter.is_inference() ? 0 : parameter._version();
  }
  return count;
}

void Asked::require_centre() const {
  OperatorHook::refuse_nesting({}, *task.model);
  TORCH_CHECK_VALUE(!task.rates || writes == count_writes(),
                    "fwdgrad::Candidates: the weights have changed. LeanES keeps no copy of them, "
                    "so its candidates last only until its next step.");
}

std::shared_ptr<const Asked> ask(const Task& task, uint64_t step,
                                 std::shared_ptr<const void> asker) {
  const auto& options = task.options;
  TORCH_CHECK_VALUE(!std::holds_alternative<Dual>(options.probe),
                    "fwdgrad::Estimator::ask: Dual needs the loss as LibTorch code. Set the probe "
                    "to fwdgrad::Antithetic.");
  TORCH_CHECK_VALUE(
      options.perturb == Perturb::kWeights && !options.split_batch &&
          !task.options.rule->traits().needs_curvature &&
          std::holds_alternative<ControlVariate>(options.guess_use),
      "fwdgrad::Estimator::ask: the candidates' losses are not enough for perturbed "
      "activations, split_batch, a rule that needs curvature such as GaussNewton, or a "
      "guess that is no ControlVariate.");
  TORCH_CHECK_VALUE(!options.sharding.communicator,
                    "fwdgrad::Estimator::ask: it is the caller who shares out candidates, so leave "
                    "`sharding` unset. Ask on every rank, and tell each of them all the losses.");
  auto asked = std::make_shared<Asked>(task, step);
  asked->asker = std::move(asker);
  asked->task.drawn = task.draw(task.weights);
  for (const auto& parameter : task.parameters) {
    asked->centre.push_back(task.rates ? parameter.detach() : parameter.detach().clone());
  }
  return asked;
}

std::unique_ptr<Variables> told_variables(const Asked& asked, const at::Tensor& losses) {
  OperatorHook::refuse_nesting({}, *asked.task.model);
  const Layout& layout = asked.task.weights;
  auto shape = layout.problems;
  shape.insert(shape.begin(), asked.size());
  TORCH_CHECK_VALUE(losses.defined() && losses.sizes() == shape,
                    "fwdgrad::Estimator::tell: a population of ", asked.task.options.population,
                    " has ", asked.size(),
                    " candidates with this probe, so the losses must have shape ",
                    at::IntArrayRef(shape), ", but have ", losses.sizes(), ".");
  return std::make_unique<ToldVariables>(
      asked, losses.detach().to(layout.device, at::kDouble, /*non_blocking=*/false, /*copy=*/true));
}

}  // namespace fwdgrad::detail
