// The torch backend: measures slopes of any closure with LibTorch's own operators.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "fwdgrad/core/measurer.h"
#include "fwdgrad/run/chunk_plan.h"
#include "fwdgrad/run/offsets.h"
#include "fwdgrad/trace/loss_runner.h"

namespace fwdgrad::detail {

/// It takes the first way that works of these: a chunk of members in one pass with offsets, the
/// same with dense noise, and a loop over the members.
class ClosureMeasurer final : public Measurer {
 public:
  /// Without `batched`, it only loops. The last of the loss's tensors may be perturbed along
  /// `riders` in the same passes. Those count in each slope, but have no sums.
  ClosureMeasurer(Request asked, Probed loss, bool batched,
                  std::shared_ptr<const Directions> riders = nullptr);

  Measurement measure(Members members, bool with_sums) override;

 protected:
  void add(std::vector<at::Tensor>& sums, at::TensorList members,
           const at::Tensor& weights) const override;

 private:
  [[nodiscard]] bool has_low_rank() const;
  /// Returns why no parameter can take offsets, if that is known without running the closure.
  [[nodiscard]] std::string obstacle_to_offsets() const;
  /// A plain run would be a large part of a cheap closure's cost. So if the latest pass was cheap,
  /// this goes without one. It returns nothing if it was not, or if this one turns out not to be.
  std::optional<Measurement> measure_as_cheap(Members members, bool with_sums);
  /// Runs the closure plainly, if the offsets or the size of a chunk depend on that, and chooses
  /// the offsets.
  void survey();
  /// From now on, draws the request's own directions, for `reason`.
  void drop_offsets(const std::string& reason);
  /// Returns nothing if the closure cannot be batched, and then says why in `failure_`.
  std::optional<Measurement> measure_batched(Members members, bool with_sums);
  Measurement measure_with(Evaluator& evaluator, Members members, bool with_sums);
  [[nodiscard]] ChunkPlan plan(Members members) const;

  Probed loss_;
  bool batched_;
  /// As they were asked for.
  std::shared_ptr<const Directions> dense_;
  Chunking chunking_;
  std::shared_ptr<const Directions> riders_;
  /// Both are null for dense noise, and the second also for low-rank noise.
  std::shared_ptr<Offsets> offsets_;
  std::shared_ptr<const Reduction> reduction_;
  std::vector<std::string> dense_reasons_;
  /// The peak of a plain pass, if it was measured.
  std::optional<int64_t> activation_bytes_;
  std::string failure_;
  /// Whether batching failed because no operator led from a parameter to the loss.
  bool found_no_dependence_ = false;
};

}  // namespace fwdgrad::detail
