// A grid of plots with one legend, as data.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace fwdgrad::apps {

struct Point {
  double x = 0;
  /// NaN leaves a gap in a line.
  double y = 0;
  /// The other edge of a band.
  double y_end = 0;
};

/// Dots differ in shape, and lines in dashes, from one group to the next, as well as in colour.
enum class Mark : uint8_t {
  kLine,
  kDashes,
  kBand,
  kSpecks,
  kDots,
  kLineAndDots,
  kCrosses,
  kTriangles
};

/// Groups from 1 to this differ in colour. After that the colours come round again.
inline constexpr size_t kColouredGroups = 6;

struct Style {
  Mark mark = Mark::kLine;
  /// Series of one group look alike. Group 0 is black.
  size_t group = 0;
  /// Makes a thin line, in the colour that this value has on the panel's colour axis.
  std::optional<double> shade{};
};

struct Series {
  Style style{};
  std::vector<Point> points{};
};

struct Tick {
  double position = 0;
  std::string label{};
};

struct Range {
  double low = 0;
  double high = 0;
};

struct Axis {
  std::string label{};
  Range range{};
  bool logarithmic = false;
  /// Chosen automatically if empty.
  std::vector<Tick> ticks{};
};

struct Panel {
  std::string title{};
  Axis x{};
  Axis y{};
  std::optional<Axis> colour{};
  /// A shaded strip across the panel, for marks that have no value on the y axis.
  std::optional<Range> band{};
  std::vector<Series> series{};
};

struct LegendEntry {
  Style style{};
  std::string label{};
};

struct Figure {
  std::string title{};
  /// If there are too many for a screen, the drawing carries on with the rest of them further down.
  size_t columns = 1;
  /// Row by row.
  std::vector<Panel> panels{};
  std::vector<LegendEntry> legend{};
};

}  // namespace fwdgrad::apps
