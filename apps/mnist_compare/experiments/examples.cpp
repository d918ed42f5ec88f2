#include "apps/mnist_compare/experiments/examples.h"

#include <ATen/ops/tensor.h>

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <vector>

#include "apps/support/report/file_contents.h"

namespace fwdgrad::apps {

// A Fisher-Yates shuffle. std::shuffle's result differs between standard libraries.
at::Tensor shuffled_indices(int64_t size, detail::Key key) {
  std::vector<int64_t> order(size);
  std::iota(order.begin(), order.end(), 0);
  for (int64_t i = 1; i < size; ++i) {
    std::swap(order[i], order[key.fold(i).value % (i + 1)]);
  }
  return at::tensor(order);
}

Dataset validation_split(const Dataset& data, uint64_t seed) {
  const int64_t size = data.train.size();
  if (size < 2) {
    throw std::invalid_argument("tuning needs two or more training examples, to hold some out");
  }
  // Every other child of the seed is a repeat's.
  const auto order = shuffled_indices(size, detail::Key{seed}.fold(~uint64_t{0}));
  const auto part = [&](int64_t first, int64_t end) {
    const auto chosen = order.slice(0, first, end).to(data.train.labels.device());
    return Examples{.images = data.train.images.index_select(0, chosen),
                    .labels = data.train.labels.index_select(0, chosen)};
  };
  const int64_t held_out = std::max<int64_t>(size / 6, 1);
  Dataset split = data;
  split.test = part(0, held_out);
  split.train = part(held_out, size);
  return split;
}

uint32_t data_checksum(const Dataset& data) {
  uint32_t sum = 0;
  for (const auto& tensor : {at::tensor(data.image_shape), data.train.images, data.train.labels,
                             data.test.images, data.test.labels}) {
    const auto values = tensor.cpu().contiguous();
    sum = checksum_of({static_cast<const char*>(values.const_data_ptr()), values.nbytes()}, sum);
  }
  return sum;
}

}  // namespace fwdgrad::apps
