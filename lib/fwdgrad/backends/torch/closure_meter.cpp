#include "fwdgrad/backends/torch/closure_meter.h"

#include "fwdgrad/backends/torch/batched.h"
#include "fwdgrad/backends/torch/looped.h"
#include "fwdgrad/backends/torch/memory_gauge.h"

namespace fwdgrad::detail {

ClosureMeter::ClosureMeter(Probed loss, bool batched, Chunking chunking)
    : loss_(std::move(loss)),
      layout_(Layout::of(loss_.tensors)),
      batched_(batched),
      chunking_(chunking) {}

Measurement ClosureMeter::measure(const Directions& directions, const Stencil& stencil,
                                  const Adder& add) {
  BatchedEvaluator batched(loss_);
  if (!batched_) {
    loop_reason_ = "the option `batched` is off";
  } else if (loop_reason_.empty()) {
    const int64_t chunk_size =
        layout_.members_per_chunk(chunking_, activation_bytes(directions.population()));
    try {
      return sweep(batched, directions, stencil, chunk_size, add);
    } catch (const c10::Error& error) {
      // If the fault is the closure's own, the loop meets it again and lets it through.
      loop_reason_ = "batching failed: " + error.msg();
    } catch (const std::runtime_error& error) {
      if (!came_from_script(error)) {
        throw;
      }
      loop_reason_ = std::string("batching failed: ") + error.what();
    }
  }

  LoopedEvaluator looped(loss_);
  Measurement result =
      sweep(looped, directions, stencil, layout_.members_per_chunk(chunking_), add);
  TORCH_CHECK_VALUE(!(batched.found_no_dependence() && looped.saw_constant_loss()),
                    "fwdgrad::Estimator: the loss depends on no parameter. Compute it inside the "
                    "closure. If it reads the parameters' memory directly, set `batched` false.");
  return result;
}

int64_t ClosureMeter::activation_bytes(int64_t population) {
  if (!activation_bytes_ && population > 1 && layout_.members_per_chunk(chunking_) > 1 &&
      chunking_.size == 0) {
    MemoryGauge gauge;
    loss_.with([&](Interposer& interposer) {
      interposer.taps.push_back(&gauge);
      interposer.opens_fused_operators = loss_.tap == nullptr;
    });
    activation_bytes_ = gauge.peak();
  }
  return activation_bytes_.value_or(0);
}

}  // namespace fwdgrad::detail
