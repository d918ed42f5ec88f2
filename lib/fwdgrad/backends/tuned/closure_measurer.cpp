#include "fwdgrad/backends/tuned/closure_measurer.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "fwdgrad/backends/torch/looped.h"
#include "fwdgrad/backends/tuned/batched.h"
#include "fwdgrad/backends/tuned/low_rank_offsets.h"
#include "fwdgrad/backends/tuned/reduced_offsets.h"
#include "fwdgrad/backends/tuned/transforms.h"
#include "fwdgrad/noise/factors.h"
#include "fwdgrad/noise/sampler.h"

namespace fwdgrad::detail {
namespace {

/// Adds the riders' noise to each chunk of members.
class WithRiders final : public Evaluator {
 public:
  WithRiders(Evaluator& inner, const Directions& riders) : inner_(inner), riders_(riders) {}

  at::Tensor centre() override { return inner_.centre(); }
  Tangents tangents(at::TensorList members) override { return inner_.tangents(joined(members)); }
  at::Tensor losses(at::TensorList members, const std::vector<double>& steps) override {
    return inner_.losses(joined(members), steps);
  }

 private:
  std::vector<at::Tensor> joined(at::TensorList members) {
    inner_.chunk_start = chunk_start;
    auto all = members.vec();
    std::ranges::copy(riders_.members(chunk_start, members.front().size(0)),
                      std::back_inserter(all));
    return all;
  }

  Evaluator& inner_;
  const Directions& riders_;
};

}  // namespace

ClosureMeasurer::ClosureMeasurer(Request asked, Probed loss, bool batched,
                                 std::shared_ptr<const Directions> riders)
    : Measurer(std::move(asked)),
      loss_(std::move(loss)),
      batched_(batched),
      dense_(request().directions),
      chunking_(request().chunking),
      riders_(std::move(riders)) {}

Measurement ClosureMeasurer::measure(Members members, bool with_sums) {
  // One tangent needs no batch, and without one the closure is left holding ordinary tensors.
  const bool lone_tangent = dense_->population() == 1 && request().stencil.steps.empty();
  failure_ = batched_ ? "" : "the option `batched` is off";
  if (batched_ && !lone_tangent) {
    auto result = measure_as_cheap(members, with_sums);
    if (!result) {
      survey();
      result = measure_batched(members, with_sums);
    }
    if (!result && offsets_) {
      drop_offsets(failure_);
      result = measure_batched(members, with_sums);
    }
    if (result) {
      return *std::move(result);
    }
    failure_ = "batching failed: " + failure_;
  }

  // If the fault is the closure's own, the loop meets it again and lets it through.
  drop_offsets("the members are evaluated one at a time");
  LoopedEvaluator looped(loss_, request().rounding);
  Measurement result = measure_with(looped, members, with_sums);
  TORCH_CHECK_VALUE(!(found_no_dependence_ && looped.saw_constant_loss()),
                    "fwdgrad::Estimator: the loss depends on no parameter. Compute it inside the "
                    "closure. If it reads the parameters' memory directly, set `batched` false.");
  result.loop_reason = failure_;
  return result;
}

void ClosureMeasurer::add(std::vector<at::Tensor>& sums, at::TensorList members,
                          const at::Tensor& weights) const {
  if (offsets_ && !reduction_) {
    add_factor_products(sums, dense_->layout(), members, weights);
  } else {
    Measurer::add(sums, members, weights);
  }
}

bool ClosureMeasurer::has_low_rank() const {
  const Sampler* sampler = Sampler::of(*dense_);
  return sampler != nullptr && sampler->factors > 0 && dense_->layout().problems.empty();
}

std::string ClosureMeasurer::obstacle_to_offsets() const {
  if (!has_low_rank() && !request().dense_reason.empty()) {
    return request().dense_reason;
  }
  if (!has_low_rank() && !WeightSurvey::may_repay(loss_.tensors, dense_->population())) {
    return "the model is too small for the reduced draw to pay";
  }
  return unfit_for_offsets(loss_.runner.model());
}

std::optional<Measurement> ClosureMeasurer::measure_as_cheap(Members members, bool with_sums) {
  const std::string obstacle = obstacle_to_offsets();
  const auto largest_argument = loss_.runner.model().cheap_pass_argument;
  if (!largest_argument || obstacle.empty()) {
    return std::nullopt;
  }
  drop_offsets(obstacle);
  activation_bytes_ = 0;
  const auto forget = c10::make_scope_exit([&] {
    activation_bytes_.reset();
    loss_.runner.limit_footprint(std::nullopt);
  });
  const auto peak = plan(members).cheap_up_to;
  if (!peak) {
    return std::nullopt;
  }
  loss_.runner.limit_footprint(Footprint{.peak = *peak, .largest_argument = *largest_argument});
  return measure_batched(members, with_sums);
}

void ClosureMeasurer::survey() {
  const int64_t population = dense_->population();
  const std::string obstacle = obstacle_to_offsets();
  drop_offsets(obstacle);
  if (!obstacle.empty() &&
      (population == 1 || chunking_.size > 0 || chunking_.members(dense_->layout()) == 1)) {
    return;
  }

  WeightSurvey weights(loss_.tensors, {.dual = request().stencil.steps.empty(),
                                       .reduces = !has_low_rank(),
                                       .population = population});
  loss_.with([&](Interposer& interposer) {
    if (obstacle.empty()) {
      interposer.taps.push_back(&weights);
    }
    interposer.opens_fused_operators = loss_.tap == nullptr;
  });
  activation_bytes_ = loss_.runner.footprint().peak;
  if (!obstacle.empty()) {
    return;
  }
  std::ranges::transform(weights.findings(), dense_reasons_.begin(), &Surveyed::dense_reason);
  if (std::ranges::none_of(dense_reasons_, &std::string::empty)) {
    return;
  }
  if (has_low_rank()) {
    offsets_ = std::make_shared<LowRankOffsets>(loss_.tensors, dense_reasons_);
    redirect(Sampler::of(*dense_)->factor_directions(dense_->layout()));
  } else {
    const auto reduced = std::make_shared<ReducedOffsets>(weights.findings(), *dense_);
    offsets_ = reduced;
    reduction_ = reduced;
    redirect(reduced->directions());
  }
}

void ClosureMeasurer::drop_offsets(const std::string& reason) {
  offsets_ = nullptr;
  reduction_ = nullptr;
  redirect(dense_);
  dense_reasons_.assign(dense_->layout().entries.size(), reason);
}

std::optional<Measurement> ClosureMeasurer::measure_batched(Members members, bool with_sums) {
  const ChunkPlan chunks = plan(members);
  BatchedEvaluator batched(loss_, {.rounding = request().rounding,
                                   .offsets = offsets_.get(),
                                   .spare_bytes = chunks.spare_bytes,
                                   .joins_steps = chunks.cheap_up_to.has_value()});
  Model& model = loss_.runner.model();
  model.cheap_pass_argument.reset();
  try {
    // The factors of many chunks go into one product, which passes over the sums only once.
    const bool sums_later = with_sums && offsets_ && !reduction_;
    Measurement result = measure_with(batched, members, with_sums && !sums_later);
    if (offsets_) {
      offsets_->verify();
    }
    if (sums_later) {
      result.sums = combine(members, result.slopes);
    }
    // Beside a large constant, a batch could grow a long way unnoticed.
    const int64_t largest = loss_.runner.footprint().largest_argument;
    if (largest <= chunks.cheap_up_to.value_or(-1)) {
      model.cheap_pass_argument = largest;
    }
    return result;
  } catch (const std::exception&) {
    failure_ = batching_failure();
  }
  found_no_dependence_ = batched.found_no_dependence();
  return std::nullopt;
}

Measurement ClosureMeasurer::measure_with(Evaluator& evaluator, Members members, bool with_sums) {
  std::optional<WithRiders> with_riders;
  Evaluator& whole = riders_ ? with_riders.emplace(evaluator, *riders_) : evaluator;
  rechunk({.size = plan(members).members, .memory_budget = chunking_.memory_budget});
  Measurement result = measure_in_chunks(whole, members, with_sums);
  rechunk(chunking_);
  result.reduction = reduction_;
  result.dense_reasons = dense_reasons_;
  for (size_t place = 0; offsets_ && place < dense_reasons_.size(); ++place) {
    result.dense_reasons[place] = offsets_->dense_reason(place);
  }
  return result;
}

ChunkPlan ClosureMeasurer::plan(Members members) const {
  int64_t bytes = riders_ ? member_bytes(riders_->layout()) : 0;
  for (size_t place = 0; offsets_ && !reduction_ && place < dense_reasons_.size(); ++place) {
    bytes += offsets_->covers(place) ? 0 : static_cast<int64_t>(loss_.tensors[place].nbytes());
  }
  return ChunkPlan::of(chunking_,
                       {.noise = request().directions->layout(),
                        .has_offsets = offsets_ != nullptr,
                        .other_bytes = bytes,
                        .activation_bytes = activation_bytes_},
                       members.count);
}

}  // namespace fwdgrad::detail
