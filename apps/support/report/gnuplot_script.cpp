#include "apps/support/report/gnuplot_script.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <string_view>

#include "apps/support/report/page_layout.h"

namespace fwdgrad::apps {
namespace {

// Okabe and Ito's palette, which colour-blind readers can tell apart, less its yellow.
constexpr std::array kColours = {"#000000", "#56B4E9", "#0072B2", "#E69F00",
                                 "#D55E00", "#009E73", "#CC79A7"};
static_assert(kColours.size() == 1 + kColouredGroups);
constexpr std::array kDotTypes = {7, 5, 13, 4, 12, 6, 14, 15};
constexpr int kCrossType = 2;
constexpr int kTriangleType = 9;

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

/// Takes the label from each tick of an x axis that would run into the one before.
void thin_labels(const Axis& axis, std::vector<Tick>& ticks) {
  constexpr double kLettersAcross = 46;
  const auto scaled = [&](double x) { return axis.logarithmic ? std::log(x) : x; };
  const double letter = (scaled(axis.range.high) - scaled(axis.range.low)) / kLettersAcross;
  double free_from = -std::numeric_limits<double>::infinity();
  for (auto& tick : ticks) {
    const double half = letter * static_cast<double>(tick.label.size() + 1) / 2;
    if (scaled(tick.position) - half < free_from) {
      tick.label.clear();
    } else if (tick.position >= axis.range.low) {
      free_from = scaled(tick.position) + half;
    }
  }
}

std::string axis_commands(std::string_view name, const Axis& axis) {
  auto chosen = axis.logarithmic && axis.ticks.empty() ? logarithmic_ticks(axis.range) : axis.ticks;
  if (name == "x" && axis.logarithmic) {
    thin_labels(axis, chosen);
  }
  std::vector<std::string> ticks;
  for (const auto& tick : chosen) {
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
  explicit ScriptWriter(std::span<const Figure> sections)
      : sections_(sections), page_(lay_out(sections)) {}

  std::string write(const std::string& name) {
    std::string sections;
    for (size_t i = 0; i < sections_.size(); ++i) {
      sections += section_commands(sections_[i], page_.sections[i]);
    }
    return fmt::format(
        R"(# Run gnuplot on this file to draw the figure again.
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
{sections}  unset multiplot; unset output
}}
)",
        fmt::arg("data", data_), fmt::arg("width", page_.width), fmt::arg("height", page_.height),
        fmt::arg("png", literal("./" + name + ".png")),
        fmt::arg("svg", literal("./" + name + ".svg")),
        fmt::arg("title", literal(sections_.front().title)), fmt::arg("sections", sections));
  }

 private:
  std::string section_commands(const Figure& figure, const SectionLayout& layout) {
    std::string text =
        "  reset; unset key; set grid lc rgb '#e8e8e8' lt 1 lw 1; set border 3\n"
        "  set tics out nomirror scale 0.5; set palette viridis; set clip two\n";
    for (size_t i = 0; i < figure.panels.size(); ++i) {
      text += margins(layout.panels[i]) + panel_commands(figure.panels[i]);
    }
    return text + legend_commands(figure, layout);
  }

  [[nodiscard]] std::string margins(const Box& box) const {
    return fmt::format(
        "  set margins at screen {:.5f}, at screen {:.5f}, at screen {:.5f}, at screen {:.5f}\n",
        box.left / page_.width, box.right / page_.width, 1 - (box.bottom / page_.height),
        1 - (box.top / page_.height));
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

  std::string panel_commands(const Panel& panel) {
    auto text =
        fmt::format("  set title {} offset 0,-0.5; unset object\n{}{}", literal(panel.title),
                    axis_commands("x", panel.x), axis_commands("y", panel.y));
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
  [[nodiscard]] std::string legend_commands(const Figure& figure,
                                            const SectionLayout& layout) const {
    auto text = fmt::format(
        "  reset; unset border; unset tics\n{}"
        "  set key center horizontal Left reverse samplen 2.5 width 1 maxcols {}\n"
        "  plot [0:1] [0:1] NaN notitle",
        margins(layout.legend), layout.legend_columns);
    for (const auto& entry : figure.legend) {
      text +=
          fmt::format(", \\\n    keyentry {} title {}", with(entry.style), literal(entry.label));
    }
    return text + '\n';
  }

  std::span<const Figure> sections_;
  PageLayout page_;
  std::string data_;
  int blocks_ = 0;
};

}  // namespace

std::string gnuplot_script(std::span<const Figure> sections, const std::string& name) {
  return ScriptWriter(sections).write(name);
}

}  // namespace fwdgrad::apps
