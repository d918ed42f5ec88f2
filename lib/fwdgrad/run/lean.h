// Noise on the weights in a step of `optim::LeanES`, which never holds a whole direction. The
// request must have standard noise with independent entries.
#pragma once

#include <memory>
#include <vector>

#include "fwdgrad/core/measurer.h"
#include "fwdgrad/run/lean_update.h"
#include "fwdgrad/trace/loss_runner.h"

namespace fwdgrad::detail {

/// Makes one member's perturbed tensors one at a time, as a run reads them.
class LeanStandIns {
 public:
  /// Both must outlive it.
  LeanStandIns(at::TensorList tensors, const Request& request)
      : tensors_(tensors), request_(request) {}

  /// Comes before each run.
  void start(int64_t member);
  /// Returns the tensor in `place`, moved by `step` along the member.
  at::Tensor moved(size_t place, double step);

 private:
  /// Writes that to `result`, which is flat, and returns it in shape.
  [[nodiscard]] at::Tensor write(const at::Tensor& result, size_t place, double step) const;
  /// Returns room for the values of `weights`. It is the memory that was last given out, unless the
  /// loss still holds that. Freeing and allocating such large blocks would fragment the heap.
  at::Tensor room_for(const at::Tensor& weights);

  at::TensorList tensors_;
  const Request& request_;
  int64_t member_ = 0;
  std::vector<at::Tensor> kept_;
  int64_t kept_bytes_ = 0;
  at::Tensor scratch_;
};

/// Returns a measurer for an ES probe that perturbs one tensor at a time. Low-rank noise on a
/// layer's weight is added to the layer's output instead. It gives no sums.
std::unique_ptr<Measurer> lean_measurer(Request request, Probed loss);

/// Takes SGD's step on `weights`, which are tensor number `place` of `directions`, along those
/// directions summed with one of `coefficients` each.
void lean_descend(const at::Tensor& weights, size_t place, const Directions& directions,
                  const at::Tensor& coefficients, LeanUpdate update);

}  // namespace fwdgrad::detail
