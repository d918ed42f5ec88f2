// Directions that are held whole, and not drawn again from a key.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "fwdgrad/core/directions.h"

namespace fwdgrad {

class HeldDirections : public Directions {
 public:
  /// `rows` has a tensor `[S, ...]` for each entry of `layout`.
  HeldDirections(Layout layout, std::vector<at::Tensor> rows)
      : Directions(std::move(layout), rows.at(0).size(0)), rows_(std::move(rows)) {}

  [[nodiscard]] const std::vector<at::Tensor>& held() const { return rows_; }

 protected:
  [[nodiscard]] std::vector<at::Tensor> draw(int64_t first, int64_t count) const override {
    auto members = rows_;
    for (auto& tensor : members) {
      tensor = tensor.narrow(0, first, count).clone();
    }
    return members;
  }

 private:
  std::vector<at::Tensor> rows_;
};

}  // namespace fwdgrad
