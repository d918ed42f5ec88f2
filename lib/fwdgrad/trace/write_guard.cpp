#include "fwdgrad/trace/write_guard.h"

#include <ATen/core/grad_mode.h>
#include <ATen/functorch/DynamicLayer.h>

#include <stdexcept>
#include <utility>

namespace fwdgrad::detail {

WriteGuard::WriteGuard(WritePolicy policy, const WeightMemory& weights, Provenance& provenance)
    : policy_(std::move(policy)),
      weights_(weights),
      provenance_(provenance),
      batched_(at::functorch::maybeCurrentDynamicLayer().has_value()) {
  // A loop over the members has lent the parameters themselves other memory.
  for (size_t place = 0; place < weights.size(); ++place) {
    note_stand_in(place, weights.parameter(place));
  }
}

void WriteGuard::note_stand_in(size_t place, const at::Tensor& stand_in) {
  const auto* memory = Unwrapped(stand_in).memory();
  if (memory != Unwrapped(weights_.unperturbed(place)).memory()) {
    stand_ins_.insert(memory);
  }
}

WriteGuard::Admission WriteGuard::admit(const OperatorFacts& facts,
                                        std::span<c10::IValue> arguments) {
  for (const auto& argument : arguments) {
    if (argument.isGenerator()) {
      const c10::impl::ExcludeDispatchKeyGuard plainly(kTransformKeys);
      policy_.journal.note(argument.toGenerator());
    }
  }
  if (facts.training && !arguments[*facts.training].toBool()) {
    return Admission::kOrdinary;
  }

  Admission admission = Admission::kOrdinary;
  const auto prepare = [&](const at::Tensor& tensor) {
    if (facts.writes_values && is_weight(tensor)) {
      Journal* journal = journal_for_weights();
      admission = journal != nullptr ? Admission::kWritesWeights : Admission::kLeftOut;
      if (journal != nullptr) {
        journal->note_values(Unwrapped(tensor).value);
      }
    } else if (!provenance_.made_by_this_run(Unwrapped(tensor))) {
      protect(facts, tensor, facts.overwrites(arguments));
    }
  };
  for (const size_t place : facts.written) {
    for_each_tensor(arguments.subspan(place, 1), prepare);
    if (batched_ && facts.training) {
      arguments[place] = c10::IValue();  // The members' statistics would not fit in one tensor.
    }
  }
  return admission;
}

void WriteGuard::admit_set_data(const at::Tensor& target, const at::Tensor& source) {
  const auto is_plain = [](const at::Tensor& tensor) {
    return Unwrapped(tensor).value.is_same(tensor);
  };
  TORCH_CHECK(!batched_ || (is_plain(target) && is_plain(source) && copies_.empty()),
              "the loss calls set_data");
  if (weights_.place_of(target)) {
    // Nothing can stop set_data, so the interposer goes on reading the earlier values.
    Journal* journal = journal_for_weights();
    (journal != nullptr ? *journal : policy_.journal).note_shape(target);
  } else if (const Unwrapped plain(target);
             !provenance_.made_by_this_run(plain) && !is_record(plain)) {
    written_.insert(target.unsafeGetTensorImpl());
    policy_.journal.note_shape(target);
  }
}

void WriteGuard::note_outcome_in(Journal& outcome) {
  policy_.journal.note_outcome_in(outcome);
  for (const auto& [address, pair] : copies_) {
    if (const Unwrapped copy(pair.second);
        !copy.members && Unwrapped(pair.first).value.is_same(pair.first)) {
      outcome.note_values(pair.first, copy.value);
    }
  }
}

at::Tensor WriteGuard::current(const at::Tensor& tensor, bool for_values) {
  if (policy_.spares_records && for_values) {
    read_.insert(Unwrapped(tensor).memory());
  }
  if (stale_.empty()) {
    return tensor;
  }
  if (const auto found = copies_.find(tensor.unsafeGetTensorImpl()); found != copies_.end()) {
    return found->second.second;
  }
  TORCH_CHECK(!stale_.contains(Unwrapped(tensor).memory()),
              "the loss reads a tensor from outside the closure after writing to its memory");
  return tensor;
}

bool WriteGuard::is_weight(const at::Tensor& tensor) const {
  const Unwrapped plain(tensor);
  return weights_.place_of(tensor) || weights_.owner_of(plain.value) ||
         (is_stand_in(plain) && !provenance_.made_by_this_run(plain));
}

Journal* WriteGuard::journal_for_weights() {
  tried_weights_ = true;
  if (policy_.stop_write) {
    policy_.stop_write();
  }
  TORCH_CHECK(policy_.weights_journal == nullptr || !(batched_ || has_stand_ins_),
              "fwdgrad: the loss changes a trainable parameter after it has read it. Only an "
              "Estimator that takes one member at a time can follow that. Change parameters before "
              "the loss reads them, or outside the closure.");
  return policy_.weights_journal;
}

void WriteGuard::protect(const OperatorFacts& facts, const at::Tensor& tensor, bool overwrites) {
  const Unwrapped plain(tensor);
  if (plain.memory() == nullptr) {
    // A batched run cannot write to a sparse tensor from outside.
    if (tensor.is_sparse() && !batched_) {
      written_.insert(tensor.unsafeGetTensorImpl());
      policy_.journal.note_shape(tensor);
    }
    return;
  }
  written_.insert(plain.memory());
  if (facts.writes_shapes) {
    written_.insert(tensor.unsafeGetTensorImpl());
  }
  if (at::GradMode::is_enabled()) {
    policy_.journal.note_history(tensor);
  }
  if (batched_) {
    write_to_copy(facts, tensor);
  } else if (!(overwrites && is_record(plain))) {
    if (facts.writes_shapes) {
      policy_.journal.note_shape(tensor);
    }
    if (facts.writes_values) {
      policy_.journal.note_values(plain.value);
    }
  }
}

void WriteGuard::write_to_copy(const OperatorFacts& facts, const at::Tensor& tensor) {
  const Unwrapped plain(tensor);
  if (facts.writes_shapes) {
    // A wrapper is the run's own view, so its shape is the run's to change.
    TORCH_CHECK(!facts.writes_values && !plain.value.is_same(tensor),
                "the loss may change the shape of a tensor from outside the closure");
    return;
  }
  if (!facts.training && !copies_.contains(tensor.unsafeGetTensorImpl())) {
    const auto copy = current(tensor, /*for_values=*/true).clone();
    provenance_.note_made(Unwrapped(copy));
    copies_.try_emplace(tensor.unsafeGetTensorImpl(), tensor, copy);
  }
  stale_.insert(plain.memory());
}

}  // namespace fwdgrad::detail
