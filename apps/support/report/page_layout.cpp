#include "apps/support/report/page_layout.h"

#include <algorithm>

namespace fwdgrad::apps {
namespace {

// Sizes in pixels.
constexpr double kPanelWidth = 330;
constexpr double kPanelHeight = 260;
constexpr double kGapAcross = 120;
constexpr double kColourBarWidth = 65;
constexpr double kGapDown = 90;
constexpr double kMargin = 25;
constexpr double kTitleHeight = 75;
constexpr double kLegendRowHeight = 22;
constexpr double kLegendSampleWidth = 80;
constexpr double kLetterWidth = 8;
constexpr double kMinWidth = 700;
/// Half of the most that Cairo can draw.
constexpr double kMaxHeight = 16000;

/// So many panels fit across a screen.
constexpr size_t kScreenColumns = 4;

size_t parts_needed(size_t items, size_t each) { return (items + each - 1) / each; }

/// The panels across the picture, if that may be `screens` wide.
size_t columns_of(const Figure& figure, size_t screens) {
  if (figure.columns <= kScreenColumns * screens) {
    return figure.columns * std::max<size_t>(kScreenColumns * (screens - 1) / figure.columns, 1);
  }
  return parts_needed(figure.columns, parts_needed(figure.columns, kScreenColumns * screens));
}

SectionLayout lay_out_section(const Figure& figure, size_t columns, double width, double top) {
  SectionLayout section;
  const double cell = (width - kMargin) / static_cast<double>(columns);
  const size_t rows = parts_needed(figure.panels.size(), figure.columns);
  double end = top;
  for (size_t i = 0; i < figure.panels.size(); ++i) {
    // Columns that do not fit move down together, so that a panel stays below its partner.
    const size_t column = i % figure.columns;
    const size_t row = (column / columns * rows) + (i / figure.columns);
    const size_t place = columns < figure.columns ? (row * columns) + (column % columns) : i;
    const size_t drawn_row = place / columns;
    const double left = cell * static_cast<double>(place % columns);
    const double down = top + (static_cast<double>(drawn_row) * (kPanelHeight + kGapDown));
    section.panels.push_back(
        {.left = left + kGapAcross,
         .right = left + cell - (figure.panels[i].colour ? kColourBarWidth : 0),
         .top = down,
         .bottom = down + kPanelHeight});
    end = std::max(end, down + kPanelHeight + kGapDown - kMargin);
  }

  size_t letters = 15;
  for (const auto& entry : figure.legend) {
    letters = std::max(letters, entry.label.size());
  }
  const double entry_width = kLegendSampleWidth + (kLetterWidth * static_cast<double>(letters));
  section.legend_columns = std::max<size_t>(static_cast<size_t>(width / entry_width), 1);
  const size_t legend_rows = 1 + parts_needed(figure.legend.size(), section.legend_columns);
  section.legend = {.left = 0.02 * width,
                    .right = 0.98 * width,
                    .top = end,
                    .bottom = end + (kLegendRowHeight * static_cast<double>(legend_rows))};
  return section;
}

}  // namespace

PageLayout lay_out(std::span<const Figure> sections) {
  for (size_t screens = 1;; ++screens) {
    const size_t columns = columns_of(sections.front(), screens);
    PageLayout page{
        .width = std::max(kMinWidth,
                          (static_cast<double>(columns) * (kPanelWidth + kGapAcross)) + kMargin)};
    for (const auto& figure : sections) {
      page.sections.push_back(
          lay_out_section(figure, columns, page.width, page.height + kTitleHeight));
      page.height = page.sections.back().legend.bottom;
    }
    if (page.height <= kMaxHeight || page.width > kMaxHeight) {
      return page;
    }
  }
}

}  // namespace fwdgrad::apps
