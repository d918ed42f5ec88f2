// LibTorch's thread pool behind a plain function, so that only one file is compiled with OpenMP.
#pragma once

#include <cstdint>
#include <functional>

namespace fwdgrad::detail {

/// The number of threads that `torch::set_num_threads` has allowed.
int64_t thread_count();

/// Calls `task(i)` for each i below `count`, giving a thread no fewer than `grain` of them.
void parallel_for_each(int64_t count, int64_t grain, const std::function<void(int64_t)>& task);

/// The same for tasks of uneven cost: a thread takes the next one whenever it is free.
void parallel_in_turn(int64_t count, const std::function<void(int64_t)>& task);

}  // namespace fwdgrad::detail
