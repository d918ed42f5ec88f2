// The torch backend: runs the members of any closure with LibTorch's own operators.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "fwdgrad/run/chunk_plan.h"
#include "fwdgrad/run/clean_products.h"
#include "fwdgrad/run/reduced_offsets.h"

namespace fwdgrad::detail {

/// Noise on further tensors, which shares the passes of a request's own directions. It counts in
/// each slope, but the measurer does not sum it.
struct ExtraNoise {
  std::shared_ptr<const Directions> directions{};
  /// The size of the noise on each of those tensors.
  std::vector<double> scales{};
};

/// It takes the first way that works of these: a chunk of members in one pass with offsets, the
/// same with dense noise, and a loop over the members. A lean request has one member in each pass.
class ClosureMeasurer final : public Measurer {
 public:
  /// Without `batched`, it only loops. Any `extra` noise is for the last of the loss's tensors.
  ClosureMeasurer(Request asked, PerturbedLoss loss, bool batched, ExtraNoise extra = {});

  Measurement measure(Members members, bool with_sums) override;

 protected:
  [[nodiscard]] Chunk draw(Members members) const override;

 private:
  /// Returns why no parameter can take offsets, if that is known without running the closure.
  [[nodiscard]] std::string obstacle_to_offsets() const;
  [[nodiscard]] bool has_offsets() const {
    return std::ranges::any_of(dense_reasons_, &std::string::empty);
  }
  /// Runs the closure plainly, if the offsets or the size of a chunk depend on that, and chooses
  /// the offsets.
  void survey();
  /// From now on, forms the noise of the request's own directions, for `reason`.
  void drop_offsets(const std::string& reason);
  [[nodiscard]] ChunkPlan plan(Members members) const;

  Measurement measure_leanly(Members members, bool with_sums);
  /// A plain run would be a large part of a cheap closure's cost. So if the latest pass was cheap,
  /// this goes without one. It returns nothing if that pass was not cheap, or if this one is not.
  std::optional<Measurement> measure_as_cheap(Members members, bool with_sums);
  /// Returns nothing if the closure cannot be batched, and then says why in `failure_`.
  std::optional<Measurement> measure_batched(Members members, bool with_sums);
  Measurement measure_with(Evaluator& evaluator, Members members, bool with_sums, int64_t size);

  PerturbedLoss loss_;
  bool batched_;
  ExtraNoise extra_;
  /// As they were asked for.
  std::shared_ptr<const Directions> dense_;
  /// Null unless the step takes the reduced draw.
  std::shared_ptr<const ReducedOffsets> reduced_;
  /// As in `OffsetNoise`.
  std::vector<std::string> dense_reasons_;
  /// The peak of a plain pass, if it was measured.
  std::optional<int64_t> activation_bytes_;
  int64_t result_bytes_ = 0;
  /// The layers' outputs in that pass, for FG's batched passes to use again.
  CleanProducts clean_;
  std::string failure_;
  /// Whether batching failed because no operator led from a parameter to the loss.
  bool found_no_dependence_ = false;
};

}  // namespace fwdgrad::detail
