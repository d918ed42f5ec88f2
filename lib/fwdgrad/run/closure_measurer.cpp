#include "fwdgrad/run/closure_measurer.h"

#include <c10/util/ScopeExit.h>

#include "fwdgrad/run/fast_pass.h"
#include "fwdgrad/run/looped.h"
#include "fwdgrad/run/stand_ins.h"
#include "fwdgrad/run/transforms.h"

namespace fwdgrad::detail {
namespace {

void require_dependence(bool found) {
  TORCH_CHECK_VALUE(found,
                    "fwdgrad::Estimator: the loss depends on no parameter. Compute it inside the "
                    "closure. If it reads the parameters' memory directly, set `batched` false.");
}

}  // namespace

ClosureMeasurer::ClosureMeasurer(Request asked, PerturbedLoss loss, bool batched, ExtraNoise extra)
    : Measurer(std::move(asked)),
      loss_(std::move(loss)),
      batched_(batched && !loss_.runner.model().habits.reads_unseen),
      extra_(std::move(extra)),
      dense_(request().directions) {}

Measurement ClosureMeasurer::measure(Members members, bool with_sums) {
  if (batched_ && request().lean) {
    return measure_leanly(members, with_sums);
  }
  // One tangent needs no batch, and without one the closure is left holding ordinary tensors.
  const bool lone_tangent = dense_->population() == 1 && request().stencil.steps.empty();
  if (loss_.runner.model().habits.reads_unseen) {
    failure_ = "the loss reads a parameter on another thread, or through its memory";
  } else {
    failure_ = batched_ ? "" : "the option `batched` is off";
  }
  if (batched_ && !lone_tangent) {
    auto result = measure_as_cheap(members, with_sums);
    if (!result) {
      survey();
      result = measure_batched(members, with_sums);
    }
    if (!result && (reduced_ || has_offsets())) {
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
  LoopedEvaluator looped(loss_, request());
  Measurement result =
      measure_with(looped, members, with_sums, request().lean ? 1 : plan(members).members);
  if (found_no_dependence_) {
    // Pairs may differ by their states, so only the two losses of a pair are compared.
    const auto compared = result.losses.size(0) > 1 ? result.losses : result.losses[0];
    require_dependence(!compared.eq(compared[0]).all().item<bool>());
  }
  result.loop_reason = failure_;
  return result;
}

Chunk ClosureMeasurer::draw(Members members) const {
  Chunk chunk =
      reduced_ ? reduced_->with_offsets(Measurer::draw(members)) : Measurer::draw(members);
  if (extra_.directions) {
    const auto parts = extra_.directions->chunk(members, request().lean).parts;
    for (size_t i = 0; i < parts.size(); ++i) {
      const double scale = extra_.scales[i];
      chunk.parts.push_back(
          scale == 1 ? parts[i] : std::make_shared<HeldNoise>(parts[i]->formed().mul(scale)));
    }
  }
  return chunk;
}

std::string ClosureMeasurer::obstacle_to_offsets() const {
  if (dense_->factor_layout() == nullptr) {
    if (!request().dense_reason.empty()) {
      return request().dense_reason;
    }
    int64_t values = 0;
    for (const auto& tensor : loss_.tensors) {
      values += unfit_for_offsets(tensor).empty() ? tensor.numel() : 0;
    }
    if (values < kLeastNormalsSpared / dense_->population()) {
      return "the model is too small for the reduced draw to pay";
    }
  }
  const LossHabits& habits = loss_.runner.model().habits;
  if (habits.writes_weights) {
    return "the loss writes to a trainable parameter";
  }
  return habits.needs_graph ? "the loss takes a gradient of its own" : "";
}

void ClosureMeasurer::survey() {
  const std::string obstacle = obstacle_to_offsets();
  drop_offsets(obstacle);
  // Under ES, only the first layers have the same input in a plain pass and in a member's.
  const bool dual = request().stencil.steps.empty();
  clean_ =
      CleanProducts(dual ? ChunkPlan::most_spare_bytes(request().chunking, dense_->layout()) : 0);
  std::optional<FastPass> pass;
  const auto prepare = [&](Interposer& interposer) {
    pass.emplace(interposer, Stacking{}, OffsetNoise{}, &clean_);
    interposer.opens_fused_operators = loss_.tap == nullptr;
  };
  if (obstacle.empty()) {
    OffsetSurvey found = OffsetSurvey::of(loss_, request(), prepare);
    dense_reasons_ = found.dense_reasons;
    if (has_offsets() && dense_->factor_layout() == nullptr) {
      reduced_ = std::make_shared<ReducedOffsets>(std::move(found), *dense_);
      redirect(reduced_->directions);
    }
  } else if (dense_->population() > 1 && request().chunking.size == 0 && chunk_size() > 1) {
    loss_.run(prepare);
  } else {
    return;
  }
  const Footprint& footprint = loss_.runner.footprint();
  activation_bytes_ = footprint.peak;
  result_bytes_ = footprint.total / std::max<int64_t>(footprint.results, 1);
}

void ClosureMeasurer::drop_offsets(const std::string& reason) {
  reduced_ = nullptr;
  redirect(dense_);
  dense_reasons_.assign(dense_->layout().entries.size(), reason);
}

ChunkPlan ClosureMeasurer::plan(Members members) const {
  const Layout* factors = has_offsets() ? dense_->factor_layout() : nullptr;
  int64_t bytes = extra_.directions ? member_bytes(extra_.directions->layout()) : 0;
  for (size_t place = 0; factors != nullptr && place < dense_reasons_.size(); ++place) {
    bytes +=
        dense_reasons_[place].empty() ? 0 : static_cast<int64_t>(loss_.tensors[place].nbytes());
  }
  return ChunkPlan::of(request().chunking,
                       {.noise = factors != nullptr ? *factors : request().directions->layout(),
                        .has_offsets = has_offsets(),
                        .other_bytes = bytes,
                        .activation_bytes = activation_bytes_,
                        .result_bytes = result_bytes_,
                        .is_unrolled = loss_.states != nullptr},
                       members.count);
}

// A lean step takes no survey, since a pass finds out for itself which noise it must form. Nor does
// it fall back on a loop, which would hold copies of all the weights.
Measurement ClosureMeasurer::measure_leanly(Members members, bool with_sums) {
  drop_offsets(obstacle_to_offsets());
  if (has_offsets()) {
    std::ranges::transform(loss_.tensors, dense_reasons_.begin(), unfit_for_offsets);
  }
  StandInEvaluator evaluator(loss_, request(), {}, clean_, dense_reasons_);
  try {
    Measurement result = measure_with(evaluator, members, with_sums, 1);
    result.loop_reason = "LeanES holds one member at a time";
    return result;
  } catch (const c10::Error&) {
    require_dependence(!evaluator.found_no_dependence());
    throw;
  }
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

std::optional<Measurement> ClosureMeasurer::measure_batched(Members members, bool with_sums) {
  const ChunkPlan chunks = plan(members);
  if (!chunks.has_spare_memory) {
    clean_ = CleanProducts();
  } else if (clean_.empty() && chunks.members < members.count) {
    clean_ = CleanProducts(ChunkPlan::most_spare_bytes(request().chunking, dense_->layout()));
  }
  StandInEvaluator batched(loss_, request(), chunks, clean_, dense_reasons_);
  Model& model = loss_.runner.model();
  model.cheap_pass_argument.reset();
  try {
    Measurement result = measure_with(batched, members, with_sums, chunks.members);
    if (reduced_) {
      reduced_->verify();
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

Measurement ClosureMeasurer::measure_with(Evaluator& evaluator, Members members, bool with_sums,
                                          int64_t size) {
  // The factors of many chunks go into one product, which passes over the sums only once.
  const bool sums_later = with_sums && dense_->factor_layout() != nullptr;
  Measurement result = measure_in_chunks(evaluator, members, with_sums && !sums_later, size);
  if (sums_later) {
    result.sums = combine(members, result.slopes);
  }
  result.reduction = reduced_;
  result.dense_reasons = dense_reasons_;
  return result;
}

}  // namespace fwdgrad::detail
