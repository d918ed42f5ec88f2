// Windows editors and spreadsheets start a UTF-8 file with a mark that is no part of its text.
#pragma once

#include <string_view>

namespace fwdgrad::apps {

constexpr std::string_view without_byte_order_mark(std::string_view text) {
  constexpr std::string_view kMark = "\xEF\xBB\xBF";
  return text.starts_with(kMark) ? text.substr(kMark.size()) : text;
}

}  // namespace fwdgrad::apps
