#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace gputrain::images {

struct Row {
  /// Where it starts in the file, from 1.
  std::int64_t line = 0;
  /// Without the spaces around them, and without empty ones at the end.
  std::vector<std::string> cells;

  std::string_view cell(std::size_t column) const { return column < cells.size() ? cells[column] : std::string_view(); }
};

/// The rows that are not empty, quoted as in RFC 4180, with any line ends. A space as `delimiter` stands for any
/// number. Throws an InputError about `name` on more than 20 million cells.
std::vector<Row> parse_csv(std::string_view text, char delimiter, const std::string& name);

}  // namespace gputrain::images
