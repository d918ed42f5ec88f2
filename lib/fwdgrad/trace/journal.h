// Undoes changes to tensors and generators.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <set>
#include <tuple>
#include <unordered_set>
#include <utility>
#include <vector>

namespace fwdgrad::detail {

/// Note each thing before it changes. Whatever has not been kept is undone on destruction.
class Journal {
 public:
  Journal() = default;
  ~Journal() { undo(); }
  Journal(const Journal&) = delete;
  Journal& operator=(const Journal&) = delete;

  /// Copies the values that `tensor` shows, and not the rest of the memory that it is a view of.
  /// If `values` is given, `undo` will write that in their place.
  void note_values(const at::Tensor& tensor, const at::Tensor& values = {});
  /// Notes its shape, and which memory it shows. Of a sparse tensor, it notes everything.
  void note_shape(const at::Tensor& tensor);
  /// Notes that it has no place in a backward graph, if that is so.
  void note_history(const at::Tensor& tensor);
  void note(const at::Generator& generator);
  /// Notes anything else. `undo` puts it back, and returns whether it had changed.
  void note(std::function<bool()> undo) { others_.push_back(std::move(undo)); }

  /// Notes in `other` each tensor that is noted here, as it now stands.
  void note_outcome_in(Journal& other);
  /// Drops the notes of these tensors and blocks of memory.
  void forget(const std::unordered_set<const void*>& addresses);

  [[nodiscard]] bool has_tensors() const { return !values_.empty() || !shapes_.empty(); }
  /// Returns whether there was anything to undo.
  bool undo();
  bool undo_shapes();
  void keep();

 private:
  struct Values {
    /// If from_blob made the memory's handle inside the closure, the memory itself may since have
    /// been freed. Only the end of the handle shows that, so the journal must not keep it alive.
    c10::weak_intrusive_ptr<c10::StorageImpl> memory;
    int64_t offset;
    std::vector<int64_t> strides;
    at::Tensor values;

    /// Returns a tensor that shows where the values belong, or none if that place is gone.
    [[nodiscard]] at::Tensor place() const;
  };

  void forget_own_tensors();

  std::vector<Values> values_;
  /// Each tensor, and another that has its earlier shape and memory.
  std::vector<std::pair<at::Tensor, at::Tensor>> shapes_;
  std::vector<std::function<bool()>> others_;
  /// A recurrent cell may write to its state thousands of times, and one note is enough.
  std::set<std::tuple<const void*, std::vector<int64_t>, std::vector<int64_t>>> noted_values_;
  std::set<const void*> noted_objects_;
};

}  // namespace fwdgrad::detail
