// Tells one closure from another, and one mode of a model from another.
#pragma once

#include <c10/util/hash.h>

#include <bitset>
#include <utility>

#include "fwdgrad/operators/operator_facts.h"

namespace fwdgrad::detail {

/// Stands for the set of a run's operators, each with its flags, its dtype and the operator before
/// it. Shapes and the number of turns of a loop are left out, so that a batch of another length
/// does not count as another closure.
class Fingerprint {
 public:
  void note(const OperatorFacts& facts, std::span<const c10::IValue> arguments) {
    uint64_t hash = facts.name_hash;
    for (const auto& argument : arguments) {
      const int64_t bytes = holds_tensor(argument) ? argument.toTensor().element_size() : 0;
      hash = (3 * hash) + (argument.isBool() && argument.toBool() ? 1 : 0) + bytes;
      met_16_bits_ |= bytes == 2 && argument.toTensor().is_floating_point();
    }
    pairs_.set(c10::hash_combine(std::exchange(previous_, hash), hash) % pairs_.size());
  }

  [[nodiscard]] uint64_t value() const { return std::hash<decltype(pairs_)>()(pairs_); }

  [[nodiscard]] bool met_16_bits() const { return met_16_bits_; }

 private:
  /// A prime number of bits, so that every bit of a hash counts.
  std::bitset<8191> pairs_;
  uint64_t previous_ = 0;
  bool met_16_bits_ = false;
};

}  // namespace fwdgrad::detail
