// Tables for a terminal.
#pragma once

#include <string>
#include <vector>

namespace fwdgrad::apps {

/// Rows of equal length, the first being the header.
using Table = std::vector<std::vector<std::string>>;

/// Aligns the first columns left and the others right, with a rule under the header.
std::string format_table(const Table& table, size_t left_columns = 1);

}  // namespace fwdgrad::apps
