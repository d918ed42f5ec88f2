#include "fwdgrad/optim/lean_layers.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/_make_dual.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>

#include "fwdgrad/distributed/sharded.h"
#include "fwdgrad/estimator/apply_rule.h"
#include "fwdgrad/estimator/layer_plan.h"
#include "fwdgrad/noise/noise_tensor.h"
#include "fwdgrad/noise/sampler.h"
#include "fwdgrad/operators/dual_level.h"
#include "fwdgrad/run/lean.h"
#include "fwdgrad/run/lone_pass.h"
#include "fwdgrad/runtime/own_arithmetic.h"

namespace fwdgrad::detail {
namespace {

/// A matrix's gradient is formed this many values at a time. Most matrices then go whole, and so
/// need not be formed twice to be normalised.
constexpr int64_t kLayerBlockValues = int64_t{1} << 22;

/// Returns one member's noise for the tensor in `place`, as `Directions::members` gives it.
at::Tensor noise_in(const Directions& directions, size_t place, int64_t member) {
  const Layout::Entry& entry = directions.layout().entries[place];
  return noise_tensor(Sampler::of(directions)->stream(member, place), 1, entry.size(),
                      directions.layout().device)
      .view(entry.shape)
      .to(entry.dtype);
}

class LeanLayerMeasurer final : public Measurer {
 public:
  /// `riders` asks for the noise on the plan's others.
  LeanLayerMeasurer(Request asked, const LayerPlan& plan, const Request& riders)
      : Measurer(std::move(asked)),
        plan_(plan),
        riders_(riders),
        stand_ins_(plan.others(), riders) {
    const auto& steps = request().stencil.steps;
    for (const auto& use : plan.uses()) {
      TORCH_CHECK_VALUE(steps.empty() || steps.front() >= epsilon_of(use.result.dtype) / 2,
                        "fwdgrad::optim::LeanES: activations of dtype ", use.result.dtype,
                        " would round away a perturbation of size ", steps.front(),
                        ". Use the probe fwdgrad::Dual, whose slopes are exact.");
    }
  }

  Measurement measure(Members members, bool /*with_sums*/) override {
    const auto centre = plan_.credit().credited(plan_.clean());
    if (!request().stencil.steps.empty()) {
      return measure_one_by_one(
          members, [&] { return at::Tensor(centre); },
          [&](int64_t member, double step) { return member_losses(member, step); });
    }
    std::vector<at::Tensor> slopes;
    for (int64_t member = members.first; member < members.first + members.count; ++member) {
      slopes.push_back(member_slopes(member));
    }
    return {.loss = centre, .slopes = at::stack(slopes)};
  }

 private:
  /// Returns the credited losses of a run with these offsets, and these stand-ins for the others.
  at::Tensor run(const std::function<at::Tensor(size_t)>& offset,
                 const std::function<at::Tensor(size_t)>& stand_in) {
    auto adder = plan_.visitor([&](size_t i, const Call& call) { add_to_output(call, offset(i)); });
    return plan_.credit().credited(plan_.run([&](Interposer& interposer) {
      interposer.taps = {&adder};
      for (size_t i = 0; i < plan_.others().size(); ++i) {
        interposer.probe(plan_.others()[i], [&stand_in, i] { return stand_in(i); });
      }
    }));
  }

  at::Tensor member_losses(int64_t member, double step) {
    stand_ins_.start(member);
    return run([&](size_t i) { return noise_in(*request().directions, i, member).mul_(step); },
               [&](size_t i) { return stand_ins_.moved(i, step * plan_.rider_scales()[i]); });
  }

  at::Tensor member_slopes(int64_t member) {
    const DualLevel level;
    const auto offset = [&](size_t i) {
      const auto noise = noise_in(*request().directions, i, member);
      return at::_make_dual(at::zeros_like(noise), noise, level.id());
    };
    const auto stand_in = [&](size_t i) {
      const auto noise = noise_in(*riders_.directions, i, member).mul_(plan_.rider_scales()[i]);
      return at::_make_dual(plan_.others()[i].clone(), noise, level.id());
    };
    return std::get<1>(level.unpack(run(offset, stand_in)));
  }

  const LayerPlan& plan_;
  const Request& riders_;
  LeanStandIns stand_ins_;
};

/// Takes each use's input in turn, and moves a weight once it has had the input of its last use.
class LayerDescent {
 public:
  /// `delta` returns the gradient of the mean loss in a use's output.
  LayerDescent(const Task& task, const LayerPlan& plan, std::function<at::Tensor(size_t)> delta,
               std::function<LeanUpdate(size_t)> update_for)
      : task_(task),
        plan_(plan),
        delta_(std::move(delta)),
        update_for_(std::move(update_for)),
        states_(task.parameters.size()) {
    for (const auto& use : plan.uses()) {
      ++states_[use.weight.place].uses;
    }
    for (const size_t place : plan.outline().with_weight_noise) {
      states_[place].moved = true;
    }
  }

  /// It ignores a use that it has had, since the runner may repeat a run.
  void take(size_t number, const at::Tensor& input) {
    if (number < next_) {
      return;
    }
    ++next_;
    const OwnArithmetic own_arithmetic;  // The closure may have turned gradients or autocast on.
    const LayerUse& use = plan_.uses()[number];
    const auto delta = delta_(number);
    if (use.bias) {
      at::Tensor& sum = states_[*use.bias].as_bias;
      sum = sum.defined() ? sum + use.bias_gradient(delta) : use.bias_gradient(delta);
    }
    State& state = states_[use.weight.place];
    state.terms.push_back(
        {.use = &use, .input = use.whitened(input, task_.options.whitening), .delta = delta});
    if (state.terms.size() == state.uses) {
      move(use.weight.place);
    }
  }

  /// Moves the biases, and decays the weights that have no gradient.
  void finish() {
    for (size_t place = 0; place < states_.size(); ++place) {
      if (states_[place].as_bias.defined() || update_for_(place).weight_decay != 0) {
        move(place);
      }
    }
  }

 private:
  struct Term {
    const LayerUse* use;
    at::Tensor input;
    at::Tensor delta;
  };

  /// Of one parameter.
  struct State {
    size_t uses = 0;
    std::vector<Term> terms{};
    at::Tensor as_bias{};
    /// The others count as moved, since their own noise moves them.
    bool moved = false;
  };

  void move(size_t place) {
    State& state = states_[place];
    const auto terms = std::exchange(state.terms, {});
    const LeanUpdate update = update_for_(place);
    if (std::exchange(state.moved, true) || update.rate == 0) {
      return;
    }
    const at::Tensor& weights = task_.parameters[place];
    const int64_t row = weights.dim() == 2 ? weights.size(1) : weights.numel();
    const auto gradient = [&](int64_t first, const at::Tensor& block) {
      auto sum = block.new_zeros(block.sizes(), plan_.layout().working_dtype());
      for (const Term& term : terms) {
        const auto shaped = weights.dim() == 2 ? sum.view({-1, row}) : sum.view(weights.sizes());
        term.use->add_weight_gradient(shaped, first / row, term.input, term.delta);
      }
      return state.as_bias.defined() ? sum.add_(state.as_bias) : sum;
    };
    const int64_t rows = std::max<int64_t>(kLayerBlockValues / row, 1);
    descend_in_blocks(weights, {.values = rows * row, .of = gradient}, update);
  }

  const Task& task_;
  const LayerPlan& plan_;
  std::function<at::Tensor(size_t)> delta_;
  std::function<LeanUpdate(size_t)> update_for_;
  std::vector<State> states_;
  size_t next_ = 0;
};

/// Ends the runner's step, and gives `descent` the inputs: those that the plan kept, or else those
/// of one more plain run.
void commit_and_descend(const Task& task, LossRunner& runner, const LayerPlan& plan,
                        const at::Tensor& slopes, LayerDescent descent) {
  if (plan.kept_inputs()) {
    runner.commit(slopes);
    for (size_t i = 0; i < plan.uses().size(); ++i) {
      descent.take(i, plan.uses()[i].input);
    }
  } else {
    auto visitor = plan.visitor([&](size_t i, const Call& call) {
      // A copy, since a tied weight has to wait for its later uses.
      descent.take(i, call.arguments[plan.uses()[i].input_argument].toTensor().detach().clone());
    });
    LonePass pass;
    runner.commit(slopes, [&](Interposer& interposer) {
      pass.serve(interposer, {.parameters = task.parameters});
      interposer.taps = {&visitor};
    });
  }
  descent.finish();
}

}  // namespace

Estimate lean_step_on_layers(const Task& task,
                             const std::function<LeanUpdate(size_t)>& update_for) {
  LossRunner runner = task.runner();
  const Chunking memory{.memory_budget = task.options.memory_budget};
  const LayerPlan plan(task, runner, memory.budget(task.weights.device) / 4);
  const auto dtype = plan.layout().working_dtype();
  Estimate result = plan.outline();
  at::Tensor any_finite;
  const auto update_of = [&](size_t place) {
    LeanUpdate update = update_for(place);
    update.measured = any_finite;
    update.padding_row = runner.padding_row(place);
    return update;
  };

  if (plan.follows_head()) {
    task.ranks.agree();
    result.loss = plan.clean().mean();
    result.slopes = result.loss.new_empty({0});
    any_finite = result.loss.isfinite();
    const auto delta = [&](size_t i) {
      return usable(plan.stream_gradient(plan.uses()[i]).to(dtype)).mul_(any_finite);
    };
    commit_and_descend(task, runner, plan, result.slopes, {task, plan, delta, update_of});
    return result;
  }

  const Request request = task.request(task.draw(plan.layout()));
  const Request riders = task.request(plan.others().empty() ? nullptr : plan.draw_for_others());
  const auto measured =
      sharded(std::make_unique<LeanLayerMeasurer>(request, plan, riders), task.ranks)
          ->measure(request.everyone(), /*with_sums=*/false);
  result.loss = plan.credit().mean_of(measured.loss);
  result.slopes = measured.slopes.movedim(0, -1);
  any_finite = (measured.losses.defined() ? measured.losses : measured.slopes).isfinite().any();

  const auto coefficients = coefficients_for(task, request.readings(measured)).movedim(-1, 0);
  const int64_t problems = plan.credit().count();
  const auto shares = coefficients.reshape({-1, problems, 1}).to(dtype) / problems;
  const auto delta = [&](size_t i) {
    at::Tensor sum;
    for (int64_t member = 0; member < shares.size(0); ++member) {
      const auto noise = noise_in(*request.directions, i, member).to(dtype).view({problems, -1});
      sum = member == 0 ? noise.mul_(shares[0]) : sum.addcmul_(noise, shares[member]);
    }
    return sum.view(plan.uses()[i].result.shape);
  };
  commit_and_descend(task, runner, plan, measured.slopes, {task, plan, delta, update_of});
  for (size_t i = 0; i < plan.others().size(); ++i) {
    lean_descend(plan.others()[i], i, *riders.directions,
                 plan.credit().mean_of(coefficients) / plan.rider_scales()[i],
                 update_of(result.with_weight_noise[i]));
  }
  return result;
}

}  // namespace fwdgrad::detail
