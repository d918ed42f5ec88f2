#include "fwdgrad/backends/torch/closure_measurer.h"

#include "fwdgrad/backends/torch/batched.h"
#include "fwdgrad/backends/torch/looped.h"
#include "fwdgrad/backends/torch/memory_gauge.h"

namespace fwdgrad::detail {

Measurement ClosureMeasurer::measure(Members members, bool with_sums) {
  BatchedEvaluator batched(loss_, request().rounding);
  // One tangent needs no batch, and without one the closure is left holding ordinary tensors.
  const bool lone_tangent = members.count == 1 && request().stencil.steps.empty();
  std::string loop_reason = batched_ ? "" : "the option `batched` is off";
  if (batched_ && !lone_tangent) {
    const int64_t bytes = activation_bytes(members);
    try {
      return measure_in_chunks(batched, members, with_sums, bytes);
    } catch (const c10::Error& error) {
      // If the fault is the closure's own, the loop meets it again and lets it through.
      loop_reason = "batching failed: " + error.msg();
    } catch (const std::runtime_error& error) {
      if (!came_from_script(error)) {
        throw;
      }
      loop_reason = std::string("batching failed: ") + error.what();
    }
  }

  LoopedEvaluator looped(loss_, request().rounding);
  Measurement result = measure_in_chunks(looped, members, with_sums);
  TORCH_CHECK_VALUE(!(batched.found_no_dependence() && looped.saw_constant_loss()),
                    "fwdgrad::Estimator: the loss depends on no parameter. Compute it inside the "
                    "closure. If it reads the parameters' memory directly, set `batched` false.");
  result.loop_reason = std::move(loop_reason);
  return result;
}

int64_t ClosureMeasurer::activation_bytes(Members members) const {
  const Chunking& chunking = request().chunking;
  if (members.count == 1 || chunking.size > 0 ||
      chunking.members(request().directions->layout()) == 1) {
    return 0;
  }
  MemoryGauge gauge;
  loss_.with([&](Interposer& interposer) {
    interposer.taps.push_back(&gauge);
    interposer.opens_fused_operators = loss_.tap == nullptr;
  });
  return gauge.peak();
}

}  // namespace fwdgrad::detail
