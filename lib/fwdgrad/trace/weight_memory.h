// Recognises the trainable parameters, and the other tensors that share their memory.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <unordered_map>
#include <vector>

namespace fwdgrad::detail {

/// It goes by the memory that the parameters have when it is made. Its answers are places in their
/// list.
class WeightMemory {
 public:
  explicit WeightMemory(at::TensorList parameters);

  [[nodiscard]] size_t size() const { return parameters_.size(); }
  [[nodiscard]] const at::Tensor& parameter(size_t place) const { return parameters_[place]; }
  /// Its values, whatever the parameter itself has been lent since.
  [[nodiscard]] const at::Tensor& unperturbed(size_t place) const { return unperturbed_[place]; }

  /// The parameter that `tensor` is.
  [[nodiscard]] std::optional<size_t> place_of(const at::Tensor& tensor) const;
  /// The parameter in whose memory `tensor` starts.
  [[nodiscard]] std::optional<size_t> owner_of(const at::Tensor& tensor) const;
  /// The parameter that `tensor` is a view of, such as its transpose.
  [[nodiscard]] std::optional<size_t> viewed_by(const at::Tensor& tensor) const;
  /// The parameter whose `data()` is `tensor`.
  [[nodiscard]] std::optional<size_t> whose_data(const at::Tensor& tensor) const;

 private:
  at::TensorList parameters_;
  std::vector<at::Tensor> unperturbed_;
  std::unordered_map<const c10::TensorImpl*, size_t> places_;
  /// Several parameters may be parts of one block.
  std::unordered_multimap<const c10::StorageImpl*, size_t> owners_;
};

/// Whether the two show the same memory in the same way.
bool has_same_entries(const at::Tensor& left, const at::Tensor& right);

/// Whether `tensor` is what `source.data()` returns.
bool is_data_of(const at::Tensor& tensor, const at::Tensor& source);

/// Whether `tensor` fills its block of memory. If not, LibTorch makes its tangent as large as the
/// whole block, which for cuDNN's recurrent layers holds all of their weights.
inline bool fills_its_memory(const at::Tensor& tensor) {
  return !tensor.has_storage() || tensor.storage().nbytes() == tensor.nbytes();
}

}  // namespace fwdgrad::detail
