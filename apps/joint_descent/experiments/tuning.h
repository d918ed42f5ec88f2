// Runs the methods of tuning_outcome.h.
#pragma once

#include <c10/core/Device.h>

#include <filesystem>
#include <functional>
#include <memory>

#include "apps/joint_descent/experiments/tuning_outcome.h"

namespace fwdgrad::apps {

struct TuningObserver {
  /// In training steps.
  std::function<void(double)> on_work;
  std::function<void(const TuningOutcome&)> on_outcome;
};

struct TuningData;

class TuningStudy {
 public:
  /// The last sixth of the training images is held out. Only those choose anything.
  TuningStudy(TuningProtocol protocol, const std::filesystem::path& data, c10::Device device);

  [[nodiscard]] TuningDataSet data_set() const;

  /// About what `on_work` is told over all repeats.
  [[nodiscard]] double work() const;

  /// Runs every method once. They all start from the same weights.
  void run(int64_t repeat, const TuningObserver& observer) const;

 private:
  TuningProtocol protocol_;
  std::shared_ptr<const TuningData> data_;
};

}  // namespace fwdgrad::apps
