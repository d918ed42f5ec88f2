#include "fwdgrad/general/measure_closure.h"

#include <torch/csrc/jit/runtime/graph_executor.h>

#include <mutex>

#include "fwdgrad/general/batched.h"
#include "fwdgrad/general/looped.h"

namespace fwdgrad::detail {

ClosureMeasurement measure_closure(const ClosureProblem& problem, const Directions& directions,
                                   const Stencil& stencil, int64_t chunk_size) {
  // The dual level, the kernel switches and the generators all belong to the whole process.
  static std::recursive_mutex turns;
  const std::scoped_lock turn(turns);
  // TorchScript's optimised graphs drop tangents without a word.
  const torch::jit::GraphOptimizerEnabledGuard unoptimised(false);

  LossRunner runner(problem.loss, problem.buffers, problem.parameters.front().device());
  BatchedEvaluator batched(runner, problem.parameters);
  ClosureMeasurement result;
  if (!problem.batched) {
    result.loop_reason = "the option `batched` is off";
  } else {
    try {
      result.measurement = sweep(batched, directions, stencil, chunk_size);
    } catch (const c10::Error& error) {
      // If the fault is the closure's own, the loop meets it again and lets it through.
      result.loop_reason = "batching failed: " + error.msg();
    }
  }

  if (!result.loop_reason.empty()) {
    LoopedEvaluator looped(runner, problem.parameters);
    result.measurement = sweep(looped, directions, stencil, chunk_size);
    TORCH_CHECK_VALUE(!(batched.found_no_dependence() && looped.saw_constant_loss()),
                      "fwdgrad::Estimator: the loss depends on no parameter. Compute it inside the "
                      "closure. If it reads the parameters' memory directly, set `batched` false.");
  }
  runner.commit();
  return result;
}

}  // namespace fwdgrad::detail
