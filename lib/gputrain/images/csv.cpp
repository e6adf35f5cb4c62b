#include "gputrain/images/csv.h"

#include <algorithm>
#include <boost/spirit/home/x3.hpp>
#include <boost/spirit/home/x3/binary.hpp>

#include "gputrain/core/error.h"
#include "gputrain/core/text.h"

namespace gputrain::images {

std::vector<Row> parse_csv(std::string_view text, char delimiter, const std::string& name) {
  namespace x3 = boost::spirit::x3;
  constexpr std::int64_t kMaxCells = 20'000'000;
  std::vector<Row> rows;
  Row row{.line = 1};
  std::int64_t cells = 0;
  const auto add = [&](std::string_view cell) {
    if (++cells > kMaxCells)
      throw InputError(name + " has more than 20 million cells", "remove the columns that are not needed");
    if (delimiter != ' ' || !cell.empty()) row.cells.emplace_back(core::trim(cell));
  };
  const auto matched = [](const auto& context) {
    return std::string_view(x3::_attr(context).begin(), x3::_attr(context).end());
  };
  const auto add_plain = [&](const auto& context) { add(matched(context)); };
  const auto add_quoted = [&](const auto& context) {
    const std::string_view cell = core::trim(matched(context));
    add(core::replace_all(std::string(cell.substr(1, cell.size() - 2)), "\"\"", "\""));
  };
  // Boost's `char_` is for ASCII alone.
  const auto any = x3::byte_;
  const auto end = x3::lit(delimiter) | x3::eol | x3::eoi;
  const auto padding = *(x3::lit(' ') - x3::lit(delimiter));
  const auto quoted = padding >> '"' >> *(x3::lit("\"\"") | (any - '"')) >> '"' >> padding >> &end;
  const auto cell = x3::raw[quoted][add_quoted] | x3::raw[*(any - end)][add_plain];
  const auto record = (cell % x3::lit(delimiter)) >> -x3::eol;

  if (text.starts_with("\uFEFF")) text.remove_prefix(3);
  for (const char *at = text.data(), *last = at + text.size(); at != last;) {
    const char* const start = at;
    x3::parse(at, last, record);
    const std::int64_t next = row.line + std::max<std::int64_t>(std::count(start, at, '\n'), 1);
    while (!row.cells.empty() && row.cells.back().empty()) row.cells.pop_back();
    if (!row.cells.empty()) rows.push_back(std::move(row));
    row = {.line = next};
  }
  return rows;
}

}  // namespace gputrain::images
