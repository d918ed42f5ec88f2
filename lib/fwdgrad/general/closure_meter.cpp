#include "fwdgrad/general/closure_meter.h"

#include "fwdgrad/general/batched.h"
#include "fwdgrad/general/looped.h"

namespace fwdgrad::detail {
namespace {

/// The dual level, the kernel switches and the generators all belong to the whole process.
std::recursive_mutex& turns() {
  static std::recursive_mutex mutex;
  return mutex;
}

}  // namespace

ClosureMeter::ClosureMeter(const ClosureProblem& problem)
    : turn_(turns()),
      parameters_(problem.parameters),
      batched_(problem.batched),
      runner_(problem.loss, problem.buffers, problem.problems, parameters_.front().device()) {}

Measurement ClosureMeter::measure(const Directions& directions, const Stencil& stencil,
                                  int64_t chunk_size) {
  BatchedEvaluator batched(runner_, parameters_);
  if (!batched_) {
    loop_reason_ = "the option `batched` is off";
  } else if (loop_reason_.empty()) {
    try {
      return sweep(batched, directions, stencil, chunk_size);
    } catch (const c10::Error& error) {
      // If the fault is the closure's own, the loop meets it again and lets it through.
      loop_reason_ = "batching failed: " + error.msg();
    }
  }

  LoopedEvaluator looped(runner_, parameters_);
  Measurement result = sweep(looped, directions, stencil, chunk_size);
  TORCH_CHECK_VALUE(!(batched.found_no_dependence() && looped.saw_constant_loss()),
                    "fwdgrad::Estimator: the loss depends on no parameter. Compute it inside the "
                    "closure. If it reads the parameters' memory directly, set `batched` false.");
  return result;
}

}  // namespace fwdgrad::detail
