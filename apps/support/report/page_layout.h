// Where a figure's panels and legends go in its picture.
#pragma once

#include <span>
#include <vector>

#include "apps/support/report/figure.h"

namespace fwdgrad::apps {

/// In pixels from the picture's top left corner.
struct Box {
  double left = 0;
  double right = 0;
  double top = 0;
  double bottom = 0;
};

struct SectionLayout {
  /// The plotting areas, without their titles and axes.
  std::vector<Box> panels{};
  Box legend{};
  size_t legend_columns = 1;
};

struct PageLayout {
  double width = 0;
  double height = 0;
  std::vector<SectionLayout> sections{};
};

/// Panels keep their size, and the picture grows with their number.
PageLayout lay_out(std::span<const Figure> sections);

}  // namespace fwdgrad::apps
