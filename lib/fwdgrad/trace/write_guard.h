// Keeps one run of a closure from changing what the next run will find.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "fwdgrad/operators/operator_facts.h"
#include "fwdgrad/trace/journal.h"
#include "fwdgrad/trace/provenance.h"
#include "fwdgrad/trace/weight_memory.h"

namespace fwdgrad::detail {

struct WritePolicy {
  /// Takes a note of each thing from outside the run before the run changes it.
  Journal& journal;
  /// The same for the trainable parameters. If it is null, writes to them are left out.
  Journal* weights_journal = nullptr;
  /// If it is given, it is called in place of such a write, and must throw.
  std::function<void()> stop_write{};
  /// Whether the run may overwrite, for good, a tensor that it has not read: a record of results.
  bool spares_records = false;
};

/// Serves one run. A plain run writes to the tensors themselves, for the journal to undo. A batched
/// run may not, and writes to copies. If a copy would not behave as the tensor does, the guard
/// throws a `c10::Error`, so that the members are taken one at a time.
class WriteGuard {
 public:
  WriteGuard(WritePolicy policy, const WeightMemory& weights, Provenance& provenance);

  enum class Admission : uint8_t { kOrdinary, kWritesWeights, kLeftOut };

  /// Prepares for an operator's writes.
  Admission admit(const OperatorFacts& facts, std::span<c10::IValue> arguments);
  /// Prepares for `target.set_data(source)`.
  void admit_set_data(const at::Tensor& target, const at::Tensor& source);

  /// Returns the tensor that an operator must take in place of `tensor`. `for_values` is false if
  /// the operator only makes a view of it or overwrites it.
  at::Tensor current(const at::Tensor& tensor, bool for_values);
  /// Notes that a write to `stand_in` is meant for the parameter in `place`.
  void note_stand_in(size_t place, const at::Tensor& stand_in);
  /// Notes that a parameter is read through a stand-in, which a write to it would not reach.
  void note_probed_parameter() { has_stand_ins_ = true; }
  [[nodiscard]] bool is_stand_in(const Unwrapped& tensor) const {
    return stand_ins_.contains(tensor.memory());
  }

  /// The addresses of the tensors and blocks of memory from outside that the run has written to.
  [[nodiscard]] const std::unordered_set<const void*>& written() const { return written_; }
  /// Notes in `outcome` how the run has left those.
  void note_outcome_in(Journal& outcome);
  /// Whether it has tried to write to a trainable parameter.
  [[nodiscard]] bool tried_weights() const { return tried_weights_; }
  /// Whether a plain run would have changed something that the journal does not hold.
  [[nodiscard]] bool held_back() const { return !stale_.empty(); }

 private:
  [[nodiscard]] bool is_weight(const at::Tensor& tensor) const;
  [[nodiscard]] bool is_record(const Unwrapped& tensor) const {
    return policy_.spares_records && !read_.contains(tensor.memory());
  }
  /// Returns the journal for a write to a parameter, or null if the write is left out.
  [[nodiscard]] Journal* journal_for_weights();
  /// Prepares for a write to a tensor from outside that is no parameter.
  void protect(const OperatorFacts& facts, const at::Tensor& tensor, bool overwrites);
  void write_to_copy(const OperatorFacts& facts, const at::Tensor& tensor);

  WritePolicy policy_;
  const WeightMemory& weights_;
  Provenance& provenance_;
  bool batched_;
  bool has_stand_ins_ = false;
  bool tried_weights_ = false;
  std::unordered_set<const void*> written_;
  std::unordered_set<const c10::StorageImpl*> stand_ins_;
  std::unordered_set<const c10::StorageImpl*> read_;
  /// The tensor that a batched run wrote to, and the copy that took the write.
  std::unordered_map<const c10::TensorImpl*, std::pair<at::Tensor, at::Tensor>> copies_;
  /// The memory that those writes, and those to running statistics, have not reached.
  std::unordered_set<const c10::StorageImpl*> stale_;
};

}  // namespace fwdgrad::detail
