#include "fwdgrad/runtime/parallel.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <atomic>

namespace fwdgrad::detail {

int64_t thread_count() { return at::get_num_threads(); }

void parallel_for_each(int64_t count, int64_t grain, const std::function<void(int64_t)>& task) {
  at::parallel_for(0, count, grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      task(i);
    }
  });
}

void parallel_in_turn(int64_t count, const std::function<void(int64_t)>& task) {
  std::atomic<int64_t> next = 0;
  at::parallel_for(0, std::min(count, thread_count()), 1, [&](int64_t /*begin*/, int64_t /*end*/) {
    for (int64_t i = next++; i < count; i = next++) {
      task(i);
    }
  });
}

}  // namespace fwdgrad::detail
