#include "fwdgrad/backends/tuned/closure_measurer.h"

#include <algorithm>

#include "fwdgrad/backends/torch/looped.h"
#include "fwdgrad/backends/tuned/batched.h"
#include "fwdgrad/backends/tuned/low_rank_offsets.h"
#include "fwdgrad/backends/tuned/memory_gauge.h"
#include "fwdgrad/backends/tuned/reduced_offsets.h"
#include "fwdgrad/noise/factors.h"
#include "fwdgrad/noise/sampler.h"

namespace fwdgrad::detail {
namespace {

/// The cost of a pass that holds less than this lies in the number of its operators.
constexpr int64_t kCheapPassBytes = int64_t{1} << 20;
/// A CPU is fastest while a chunk's activations stay in its last cache.
constexpr int64_t kCpuActivationBytes = int64_t{12} << 20;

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
    survey();
    auto result = measure_batched(members, with_sums);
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

void ClosureMeasurer::survey() {
  const Sampler* sampler = Sampler::of(*dense_);
  const int64_t population = dense_->population();
  const bool low_rank =
      sampler != nullptr && sampler->factors > 0 && dense_->layout().problems.empty();
  std::string obstacle = low_rank ? "" : request().dense_reason;
  if (obstacle.empty()) {
    obstacle = unfit_for_offsets(loss_.runner.model());
  }
  if (obstacle.empty() && !low_rank && !WeightSurvey::may_repay(loss_.tensors, population)) {
    obstacle = "the model is too small for the reduced draw to pay";
  }
  drop_offsets(obstacle);
  if (!obstacle.empty() &&
      (population == 1 || chunking_.size > 0 || chunking_.members(dense_->layout()) == 1)) {
    return;
  }

  MemoryGauge gauge;
  WeightSurvey weights(loss_.tensors, {.dual = request().stencil.steps.empty(),
                                       .reduces = !low_rank,
                                       .population = population});
  loss_.with([&](Interposer& interposer) {
    interposer.taps.push_back(&gauge);
    if (obstacle.empty()) {
      interposer.taps.push_back(&weights);
    }
    interposer.opens_fused_operators = loss_.tap == nullptr;
  });
  activation_bytes_ = gauge.peak();
  if (!obstacle.empty()) {
    return;
  }
  std::ranges::transform(weights.findings(), dense_reasons_.begin(), &Surveyed::dense_reason);
  if (std::ranges::none_of(dense_reasons_, &std::string::empty)) {
    return;
  }
  if (low_rank) {
    offsets_ = std::make_shared<LowRankOffsets>(loss_.tensors, dense_reasons_);
    redirect(sampler->factor_directions(dense_->layout()));
  } else {
    const auto reduced =
        std::make_shared<ReducedOffsets>(weights.findings(), *dense_, loss_.runner.model());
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
  const Layout& layout = request().directions->layout();
  const int64_t bytes = member_bytes(layout) + other_bytes();
  const int64_t chunk = std::min(chunk_size(), members.count);
  // A chunk takes about three times its members' bytes, and so may leave a quarter of the budget.
  const int64_t quarter = chunking_.budget(layout.device) / 4;
  const bool has_spare = activation_bytes_ && chunk * bytes <= quarter;
  BatchedEvaluator batched(
      loss_, {.rounding = request().rounding,
              .offsets = offsets_.get(),
              .spare_bytes = chunk < members.count && has_spare ? quarter : 0,
              .joins_steps = !offsets_ && activation_bytes_ && chunk * bytes < kCheapPassBytes});
  try {
    // The factors of many chunks go into one product, which passes over the sums only once.
    const bool sums_later = with_sums && offsets_ && !reduction_;
    Measurement result = measure_with(batched, members, with_sums && !sums_later);
    if (sums_later) {
      result.sums = combine(members, result.slopes);
    }
    return result;
  } catch (const c10::Error& error) {
    failure_ = error.msg();
  } catch (const std::runtime_error& error) {
    if (!came_from_script(error)) {
      throw;
    }
    failure_ = error.what();
  }
  found_no_dependence_ = batched.found_no_dependence();
  return std::nullopt;
}

Measurement ClosureMeasurer::measure_with(Evaluator& evaluator, Members members,
                                          bool with_sums) {
  std::optional<WithRiders> with_riders;
  Evaluator& whole = riders_ ? with_riders.emplace(evaluator, *riders_) : evaluator;
  rechunk({.size = chunk_size(), .memory_budget = chunking_.memory_budget});
  Measurement result = measure_in_chunks(whole, members, with_sums);
  rechunk(chunking_);
  result.reduction = reduction_;
  result.dense_reasons = dense_reasons_;
  for (size_t place = 0; offsets_ && place < dense_reasons_.size(); ++place) {
    result.dense_reasons[place] = offsets_->dense_reason(place);
  }
  return result;
}

int64_t ClosureMeasurer::chunk_size() const {
  const Layout& layout = request().directions->layout();
  const int64_t most = chunking_.members(layout, other_bytes());
  if (chunking_.size > 0 || !layout.device.is_cpu() || activation_bytes_.value_or(0) == 0) {
    return most;
  }
  return std::clamp<int64_t>(kCpuActivationBytes / activation_bytes_.value_or(1), 1, most);
}

int64_t ClosureMeasurer::other_bytes() const {
  int64_t bytes = activation_bytes_.value_or(0) + (riders_ ? member_bytes(riders_->layout()) : 0);
  for (size_t place = 0; offsets_ && !reduction_ && place < dense_reasons_.size(); ++place) {
    bytes += offsets_->covers(place) ? 0 : static_cast<int64_t>(loss_.tensors[place].nbytes());
  }
  return bytes;
}

}  // namespace fwdgrad::detail
