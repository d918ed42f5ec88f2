// What a sweep does with its data, apart from training on it.
#pragma once

#include <cstdint>

#include "apps/support/datasets/dataset.h"
#include "fwdgrad/runtime/key.h"

namespace fwdgrad::apps {

/// Returns 0 to `size` - 1, in the order that `key` decides.
at::Tensor shuffled_indices(int64_t size, detail::Key key);

/// Returns the training examples alone, with a random sixth of them held out as the test set.
Dataset validation_split(const Dataset& data, uint64_t seed);

/// Covers the examples and their order, and not the form of the files that they came from.
uint32_t data_checksum(const Dataset& data);

}  // namespace fwdgrad::apps
