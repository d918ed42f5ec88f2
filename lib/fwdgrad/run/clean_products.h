// The unperturbed pass is the same for every chunk of members, and its layers are most of its cost.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "fwdgrad/layers/layer.h"

namespace fwdgrad::detail {

/// Serves one step. It keeps layers' outputs from the first run for the later ones, as far as its
/// memory goes. It does so only on a CPU, since it has to look at each input to know it again.
class CleanProducts {
 public:
  explicit CleanProducts(int64_t bytes = 0) : room_(bytes) {}

  void start_run() { next_ = 0; }
  [[nodiscard]] bool empty() const { return kept_.empty(); }

  /// Returns `layer.apply(input, weight)`, which the caller may write to.
  at::Tensor apply(const Layer& layer, const at::Tensor& input, const at::Tensor& weight);

 private:
  struct Kept {
    Layer layer;
    at::Tensor input;
    /// It does not keep the weight alive, but does keep any other from taking its address.
    c10::weak_intrusive_ptr<c10::StorageImpl> weight_memory;
    /// Where the weight lies in that memory, and LibTorch's count of the writes to it.
    std::vector<int64_t> weight_state;
    at::Tensor output;
  };

  std::vector<Kept> kept_;
  size_t next_ = 0;
  int64_t room_;
};

}  // namespace fwdgrad::detail
