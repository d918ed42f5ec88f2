// The tuned pass of a single member whose tensors are plain ones, as in a lean step.
#pragma once

#include <optional>
#include <string>

#include "fwdgrad/run/fast_pass.h"

namespace fwdgrad::detail {

/// It also takes the cross-entropy of many logits a few rows at a time, so that their
/// log-probabilities never exist all at once. It must outlive the run.
class LonePass final : public Shortcuts {
 public:
  void serve(Interposer& interposer, FastPass::OffsetNoise noise) {
    pass_.emplace(interposer, Stacking{}, none_, std::move(noise));
    interposer.shortcuts = this;
  }
  [[nodiscard]] std::string reader() const { return pass_ ? pass_->reader() : ""; }

  std::optional<size_t> spared_argument(const OperatorFacts& facts,
                                        std::span<const c10::IValue> arguments) override {
    return pass_ ? pass_->spared_argument(facts, arguments) : std::nullopt;
  }
  bool answer(const c10::OperatorHandle& op, const OperatorFacts& facts, torch::jit::Stack* stack,
              std::optional<size_t> spared) override;

 private:
  CleanProducts none_;
  std::optional<FastPass> pass_;
};

}  // namespace fwdgrad::detail
