#include "fwdgrad/operators/random_replay.h"

#include <c10/util/ScopeExit.h>

namespace fwdgrad::detail {

void RandomReplay::start_run() {
  if (!is_recorded_) {
    rewind();
    starts_.clear();
  }
  latest_.reset();
  draws_ = 0;
}

void RandomReplay::call(const std::function<void()>& draw) {
  const GeneratorStates global({device_});
  const int64_t number = draws_++;
  if (is_recorded_) {
    (starts_.contains(number) ? starts_.at(number) : latest_.value_or(global)).restore();
  } else if (!latest_ || latest_->hash() != global.hash()) {
    starts_.emplace(number, global);
  }
  const auto put_back = c10::make_scope_exit([&] {
    latest_ = GeneratorStates({device_});
    if (is_recorded_) {
      global.restore();
    }
  });
  draw();
}

void RandomReplay::rewind() const {
  if (!starts_.empty()) {
    starts_.begin()->second.restore();
  }
}

}  // namespace fwdgrad::detail
