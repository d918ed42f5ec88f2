// Meets the layers of a trace again in a later run.
#pragma once

#include <cstdint>
#include <functional>
#include <unordered_set>
#include <utility>

#include "fwdgrad/trace/trace.h"

namespace fwdgrad::detail {

/// Visits each of the trace's uses as a run comes to it. Throws if the run meets other layers.
class LayerVisitor final : public Tap {
 public:
  /// Takes the use's place in the trace's list, and the operator that has just run the layer.
  using Visit = std::function<void(size_t, const Call&)>;

  /// A perturbation may change the shape of a later layer, as when a gate sends an expert other
  /// rows. If `skip` is set, it is called for such a use in place of `visit`, and the run goes on.
  LayerVisitor(const Trace& trace, Visit visit, std::function<void(size_t)> skip = {})
      : trace_(trace), visit_(std::move(visit)), skip_(std::move(skip)) {}

  void start() override;
  void finish() override;
  void see(const Call& call) override;

 private:
  const Trace& trace_;
  Visit visit_;
  std::function<void(size_t)> skip_;
  int64_t products_ = 0;
  size_t next_ = 0;
  /// The tensors that this run has rearranged, or given to a product.
  std::unordered_set<const c10::TensorImpl*> read_;
};

/// Adds `offset`, which has as many values, to the output that a visited layer hands the closure.
void add_to_output(const Call& call, const at::Tensor& offset);

}  // namespace fwdgrad::detail
