// A base for guesses that learn.
#pragma once

#include <string>
#include <vector>

#include "fwdgrad/core/guess.h"

namespace fwdgrad {

/// Keeps a step size and some tensors that start at zero, and saves and loads the tensors. A guess
/// that derives from it only needs `predict` and `update`: see `BootstrappedGuess`.
class StoredGuess : public Guess {
 public:
  /// A file holds what was learned, and no options. One from another class or form, or for other
  /// shapes, is refused. A guess that is still unused finds the wrong shapes at its first use.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 protected:
  /// `name` stands in errors and files. Throws unless `beta` is above 0 and at most `max_beta`.
  StoredGuess(std::string name, size_t tensors, double beta, double max_beta);

  /// Returns tensor number `index`, or zeros if it has none yet, with `shape` and `like`'s dtype
  /// and device. Throws if it has another shape.
  [[nodiscard]] at::Tensor state(size_t index, at::IntArrayRef shape, const at::Tensor& like) const;
  [[nodiscard]] at::Tensor state(size_t index, const at::Tensor& like) const {
    return state(index, like.sizes(), like);
  }
  void set_state(size_t index, at::Tensor value) { state_.at(index) = std::move(value); }

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] double beta() const { return beta_; }

 private:
  std::string name_;
  std::vector<at::Tensor> state_;
  double beta_;
};

}  // namespace fwdgrad
