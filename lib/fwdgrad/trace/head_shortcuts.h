// A language model's logits are often the largest tensors of a pass. Inference holds two of their
// size, and LibTorch's backward pass through the cross-entropy three. Differentiated by hand it
// needs only one, and the output layer can take the fast product both ways.
#pragma once

#include "fwdgrad/trace/shortcuts.h"

namespace fwdgrad::detail {

/// Answers `linear` and the plain cross-entropy while a graph is recorded. That graph leads to no
/// weight, and allows one backward pass.
class HeadShortcuts final : public Shortcuts {
 public:
  std::optional<size_t> spared_argument(const OperatorFacts& /*facts*/,
                                        std::span<const c10::IValue> /*arguments*/) override {
    return std::nullopt;
  }
  bool answer(const c10::OperatorHandle& op, const OperatorFacts& facts, torch::jit::Stack* stack,
              std::optional<size_t> spared) override;
};

}  // namespace fwdgrad::detail
