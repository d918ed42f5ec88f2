// Shows how far a job has come.
#pragma once

#include <chrono>
#include <memory>
#include <string>

namespace indicators {
class ProgressBar;
}  // namespace indicators

namespace fwdgrad::apps {

/// A bar with the time left if standard error is a terminal, else a log line now and then. Work is
/// counted in any unit that is roughly proportional to time.
class Progress {
 public:
  explicit Progress(double total_work);
  ~Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  /// Names what is being done now.
  void describe(std::string activity) { activity_ = std::move(activity); }

  void advance(double work);

  /// Adds work that was not foreseen to the total.
  void add(double work) { total_ += work; }

  /// Takes work that will not be done out of the total.
  void skip(double work) { total_ -= work; }

  /// Removes the bar until the next `advance`, to make way for a log line.
  void clear();

 private:
  using Clock = std::chrono::steady_clock;

  std::unique_ptr<indicators::ProgressBar> bar_;
  std::string activity_;
  double total_;
  double done_ = 0;
  Clock::time_point start_ = Clock::now();
  Clock::time_point shown_ = start_;
};

}  // namespace fwdgrad::apps
