#include "apps/support/report/gnuplot_script.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <string_view>

namespace fwdgrad::apps {
namespace {

// Okabe and Ito's palette, which colour-blind readers can tell apart, less its yellow.
constexpr std::array kColours = {"#000000", "#56B4E9", "#0072B2", "#E69F00",
                                 "#D55E00", "#009E73", "#CC79A7"};
constexpr std::array kDotTypes = {7, 5, 13, 4, 12, 6, 14, 15};
constexpr int kCrossType = 2;
constexpr int kTriangleType = 9;

// Sizes in pixels.
constexpr double kPanelWidth = 330;
constexpr double kPanelHeight = 260;
constexpr double kGapAcross = 120;
constexpr double kColourBarWidth = 65;
constexpr double kGapDown = 90;
constexpr double kTitleHeight = 75;
constexpr double kLegendRowHeight = 22;
constexpr double kLegendColumnWidth = 200;
constexpr double kMinWidth = 700;

/// Single quotes turn off gnuplot's escapes, backquotes and macros. A line break would end them.
std::string literal(std::string_view text) {
  std::string result = "'";
  for (const char c : text) {
    result += c == '\'' ? "''" : std::string(1, c == '\n' || c == '\r' ? ' ' : c);
  }
  return result + "'";
}

std::string with(Style style) {
  if (style.shade) {
    return fmt::format("with lines lw 1 lc palette cb {}", *style.shade);
  }
  const auto colour = fmt::format("lc rgb '{}'", kColours.at(style.group % kColours.size()));
  const auto line = fmt::format("lw 2 dt {}", 1 + (style.group / kColours.size() % 5));
  const int dot = kDotTypes.at(style.group % kDotTypes.size());
  switch (style.mark) {
    case Mark::kLine:
      return fmt::format("with lines {} {}", colour, line);
    case Mark::kDashes:
      return fmt::format("with lines {} lw 1.6 dt (12, 10)", colour);
    case Mark::kBand:
      return fmt::format("with filledcurves {} fs transparent solid 0.25 noborder", colour);
    case Mark::kSpecks:
      return fmt::format("with points {} pt 7 ps 0.4", colour);
    case Mark::kDots:
      return fmt::format("with points {} pt {} ps 0.8", colour, dot);
    case Mark::kLineAndDots:
      return fmt::format("with linespoints {} {} pt {} ps 0.8", colour, line, dot);
    case Mark::kCrosses:
      return fmt::format("with points {} pt {} ps 0.9 lw 2", colour, kCrossType);
    case Mark::kTriangles:
      return fmt::format("with points {} pt {} ps 1.3", colour, kTriangleType);
  }
  return {};
}

/// Powers of ten, and on a short axis their doubles and halves too. gnuplot's own would collide.
std::vector<Tick> logarithmic_ticks(Range range) {
  std::vector<Tick> ticks;
  for (int power = static_cast<int>(std::floor(std::log10(range.low)));
       power <= std::log10(range.high); ++power) {
    for (const int digit : {1, 2, 5}) {
      const double position = digit * std::pow(10.0, power);
      if (digit == 1 || range.high / range.low < 100) {
        ticks.push_back({.position = position,
                         .label = power < -3 ? fmt::format("{}e{}", digit, power)
                                             : fmt::format("{:g}", position)});
      }
    }
  }
  return ticks;
}

std::string axis_commands(std::string_view name, const Axis& axis) {
  std::vector<std::string> ticks;
  for (const auto& tick :
       axis.logarithmic&& axis.ticks.empty() ? logarithmic_ticks(axis.range) : axis.ticks) {
    ticks.push_back(fmt::format("{} {:.12g}", literal(tick.label), tick.position));
  }
  return fmt::format(
      "  unset logscale {0}; set {0}range [{1}:{2}]; {3}set {0}label {4}; set {0}tics {5}\n", name,
      axis.range.low, axis.range.high,
      axis.logarithmic ? fmt::format("set logscale {}; ", name) : "", literal(axis.label),
      ticks.empty() ? "autofreq" : fmt::format("({})", fmt::join(ticks, ", ")));
}

bool has_points(const Series& series) {
  return std::ranges::any_of(series.points, [](Point point) { return std::isfinite(point.y); });
}

class ScriptWriter {
 public:
  explicit ScriptWriter(const Figure& figure)
      : figure_(figure),
        width_(std::max(kMinWidth,
                        (static_cast<double>(figure.columns) * (kPanelWidth + kGapAcross)) + 25)),
        legend_columns_(static_cast<size_t>(width_ / kLegendColumnWidth)),
        legend_height_(kLegendRowHeight * (1 + rows_of(figure.legend.size(), legend_columns_))),
        height_(kTitleHeight + legend_height_ - 25 +
                (rows_of(figure.panels.size(), figure.columns) * (kPanelHeight + kGapDown))) {}

  std::string write(const std::string& name) {
    std::string panels;
    for (size_t i = 0; i < figure_.panels.size(); ++i) {
      panels += panel_commands(i);
    }
    return fmt::format(R"(# Run gnuplot on this file to draw the figure again.
set encoding utf8
{data}
do for [format = 1:2] {{
  if (format == 1) {{
    set terminal pngcairo noenhanced size {width},{height} font 'DejaVu Sans,10'
    set output {png}
  }} else {{
    set terminal svg noenhanced size {width},{height} font 'DejaVu Sans,13' background 'white'
    set output {svg}
  }}
  reset; set multiplot title {title}
  unset key; set grid lc rgb '#e8e8e8' lt 1 lw 1; set border 3; set tics out nomirror scale 0.5
  set palette viridis; set clip two
{panels}{legend}  unset multiplot; unset output
}}
)",
                       fmt::arg("data", data_), fmt::arg("width", width_),
                       fmt::arg("height", height_), fmt::arg("png", literal("./" + name + ".png")),
                       fmt::arg("svg", literal("./" + name + ".svg")),
                       fmt::arg("title", literal(figure_.title)), fmt::arg("panels", panels),
                       fmt::arg("legend", legend_commands()));
  }

 private:
  static double rows_of(size_t items, size_t columns) {
    return std::ceil(static_cast<double>(items) / static_cast<double>(columns));
  }

  std::string add_data(const Series& series) {
    const auto name = fmt::format("$series{}", ++blocks_);
    const bool band = series.style.mark == Mark::kBand;
    data_ += name + " << END\n";
    for (const auto point : series.points) {
      if (std::isfinite(point.y)) {
        data_ += fmt::format("{:.7g} {:.7g}", point.x, point.y);
        data_ += band ? fmt::format(" {:.7g}", point.y_end) : "";
      }
      data_ += '\n';
    }
    data_ += "END\n";
    return band ? name + " using 1:2:3" : name;
  }

  std::string panel_commands(size_t index) {
    const Panel& panel = figure_.panels[index];
    const size_t row = index / figure_.columns;
    const double cell = (width_ - 25) / static_cast<double>(figure_.columns);
    const double right = cell * static_cast<double>(1 + (index % figure_.columns));
    const double top =
        height_ - kTitleHeight - (static_cast<double>(row) * (kPanelHeight + kGapDown));
    auto text = fmt::format(
        "  set margins at screen {:.4f}, at screen {:.4f}, at screen {:.4f}, at screen {:.4f}\n"
        "  set title {} offset 0,-0.5; unset object\n{}{}",
        (right - cell + kGapAcross) / width_,
        (right - (panel.colour ? kColourBarWidth : 0)) / width_, (top - kPanelHeight) / height_,
        top / height_, literal(panel.title), axis_commands("x", panel.x),
        axis_commands("y", panel.y));
    if (panel.colour) {
      text += axis_commands("cb", *panel.colour) + "  set cblabel norotate\n";
    }
    if (panel.band) {
      text += fmt::format(
          "  set object rectangle from graph 0, first {} to graph 1, first {} back fc rgb "
          "'#f0f0f0' fs solid noborder\n",
          panel.band->low, panel.band->high);
    }
    text += "  plot NaN notitle";
    for (const auto& series : panel.series) {
      if (has_points(series)) {
        text += fmt::format(", \\\n    {} {}", add_data(series), with(series.style));
      }
    }
    return text + '\n';
  }

  /// The legend is an empty plot of its own below the panels.
  [[nodiscard]] std::string legend_commands() const {
    auto text = fmt::format(
        "  reset; unset border; unset tics\n"
        "  set margins at screen 0.02, at screen 0.98, at screen 0, at screen {:.4f}\n"
        "  set key center horizontal Left reverse samplen 2.5 width 1 maxcols {}\n"
        "  plot [0:1] [0:1] NaN notitle",
        legend_height_ / height_, legend_columns_);
    for (const auto& entry : figure_.legend) {
      text +=
          fmt::format(", \\\n    keyentry {} title {}", with(entry.style), literal(entry.label));
    }
    return text + '\n';
  }

  const Figure& figure_;
  double width_;
  size_t legend_columns_;
  double legend_height_;
  double height_;
  std::string data_;
  int blocks_ = 0;
};

}  // namespace

std::string gnuplot_script(const Figure& figure, const std::string& name) {
  return ScriptWriter(figure).write(name);
}

}  // namespace fwdgrad::apps
