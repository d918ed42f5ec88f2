#include "fwdgrad/joint/radial_search.h"

#include <c10/util/hash.h>
#include <torch/serialize/archive.h>

#include <cmath>

namespace fwdgrad::detail {

Radii Radii::between(std::string_view name, double max_radius, double min_radius) {
  check_positive(name, "max_radius", max_radius);
  check_positive(name, "min_radius", min_radius);
  TORCH_CHECK_VALUE(min_radius <= max_radius, name,
                    ": min_radius must be at most max_radius, but they are ", min_radius, " and ",
                    max_radius, ".");
  Radii radii{.largest = max_radius, .count = 1};
  while (std::ldexp(max_radius, 1 - radii.count) > min_radius) {
    ++radii.count;
  }
  return radii;
}

RadialSearch::RadialSearch(Block moved, Block fixed, bool cache_loss)
    : moved_(std::move(moved)), fixed_(std::move(fixed)), cache_loss_(cache_loss) {}

double RadialSearch::try_radii(const Objective& objective, Radii radii, Tally& tally) {
  const bool cached = cache_loss_ && cached_loss_ != kFailedLoss && cached_at_ == fingerprint();
  double lowest = cached ? cached_loss_ : tally.value_of(objective);

  const size_t size = moved_.size();
  std::vector<double> start(size);
  moved_.read(start);
  auto best = start;
  auto candidate = start;
  std::vector<float> normals(size);
  double scale = radii.largest / std::sqrt(static_cast<double>(size));
  try {
    for (int radius = 0; radius < radii.count; ++radius, scale /= 2) {
      tally.draw_normals(radius, normals);
      for (size_t i = 0; i < size; ++i) {
        candidate[i] = start[i] + (scale * normals[i]);
      }
      moved_.clamp(candidate);
      moved_.write(candidate);
      const double loss = tally.value_of(objective);
      if (loss < lowest && moved_.can_hold(candidate)) {
        lowest = loss;
        best.swap(candidate);
      }
    }
  } catch (...) {
    moved_.write(start);
    throw;
  }
  moved_.write(best);

  if (cache_loss_) {
    cached_loss_ = lowest;
    cached_at_ = fingerprint();
  }
  return lowest;
}

void RadialSearch::save(torch::serialize::OutputArchive& archive) const {
  archive.write("cached_loss", c10::IValue(cached_loss_));
  archive.write("cached_at", c10::IValue(cached_at_));
}

void RadialSearch::load(torch::serialize::InputArchive& archive) {
  c10::IValue value;
  archive.read("cached_loss", value);
  cached_loss_ = value.toDouble();
  archive.read("cached_at", value);
  cached_at_ = value.toInt();
}

int64_t RadialSearch::fingerprint() const {
  return static_cast<int64_t>(c10::hash_combine(moved_.fingerprint(), fixed_.fingerprint()));
}

}  // namespace fwdgrad::detail
