// Lends parameters other values.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace fwdgrad::detail {

/// The parameters get their own memory back, untouched, when it is destroyed.
class SwappedValues {
 public:
  explicit SwappedValues(at::TensorList parameters) : parameters_(parameters) {
    for (const auto& parameter : parameters) {
      originals_.push_back(parameter.variable_data());
    }
  }

  ~SwappedValues() {
    for (size_t i = 0; i < originals_.size(); ++i) {
      set(i, originals_[i]);
    }
  }

  SwappedValues(const SwappedValues&) = delete;
  SwappedValues& operator=(const SwappedValues&) = delete;

  [[nodiscard]] const at::Tensor& original(size_t index) const { return originals_[index]; }
  void set(size_t index, const at::Tensor& values) const { parameters_[index].set_data(values); }

 private:
  at::TensorList parameters_;
  std::vector<at::Tensor> originals_;
};

}  // namespace fwdgrad::detail
