#include "apps/support/progress.h"

#include <spdlog/spdlog.h>
#include <unistd.h>

#include <algorithm>
#include <indicators/progress_bar.hpp>
#include <iostream>

namespace fwdgrad::apps {
namespace {

using namespace std::chrono_literals;

constexpr auto kBarInterval = 100ms;
constexpr auto kLogInterval = 30s;

}  // namespace

Progress::Progress(double total_work) : total_(total_work) {
  if (isatty(STDERR_FILENO) != 0) {
    namespace option = indicators::option;
    bar_ = std::make_unique<indicators::ProgressBar>(
        option::BarWidth{16}, option::Stream{std::cerr}, option::ShowPercentage{true});
  }
}

Progress::~Progress() { clear(); }

void Progress::advance(double work) {
  done_ += work;
  const auto now = Clock::now();
  if (now - shown_ < (bar_ ? kBarInterval : kLogInterval)) {
    return;
  }
  shown_ = now;

  const double share = std::min(done_ / total_, 1.0);
  const auto left = std::chrono::ceil<std::chrono::seconds>((now - start_) * (1 - share) / share);
  const auto status = fmt::format("{}:{:02} left, {}", left / 1min, (left % 1min) / 1s, activity_);
  // At 100% the bar would end its line and stay there.
  const auto percent = std::min<size_t>(static_cast<size_t>(100 * share), 99);
  if (bar_) {
    bar_->set_option(indicators::option::PostfixText{status});
    bar_->set_progress(percent);
  } else {
    spdlog::info("{}% done, {}", percent, status);
  }
}

void Progress::clear() {
  if (bar_) {
    std::cerr << "\r\033[K" << std::flush;
  } else {
    shown_ = Clock::now();
  }
}

}  // namespace fwdgrad::apps
