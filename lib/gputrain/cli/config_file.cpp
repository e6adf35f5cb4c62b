#include "gputrain/cli/config_file.h"

#include <algorithm>
#include <fmt/format.h>

#include "gputrain/cli/switch_value.h"
#include "gputrain/cli/text_file.h"
#include "gputrain/core/error.h"
#include "gputrain/core/text.h"

namespace gputrain::cli {

namespace {

/// A line that was pasted from a web page or a mail often has no-break spaces. Inside a value they stay as they are.
std::string_view trim_blanks(std::string_view text) {
  constexpr std::string_view kNoBreakSpace = "\u00a0";
  text = core::trim(text);
  while (text.starts_with(kNoBreakSpace)) text = core::trim(text.substr(kNoBreakSpace.size()));
  while (text.ends_with(kNoBreakSpace)) text = core::trim(text.substr(0, text.size() - kNoBreakSpace.size()));
  return text;
}

std::string_view value_of(std::string_view text, const std::string& where) {
  if (text.starts_with("\u201c") || text.starts_with("\u2018")) {
    throw InputError(where + " has curly quotes", "use straight quotes, or none");
  }
  if (text.starts_with('"') || text.starts_with('\'')) {
    const auto close = text.find(text[0], 1);
    const std::string_view rest = close == std::string_view::npos ? "?" : trim_blanks(text.substr(close + 1));
    if (!rest.empty() && rest[0] != '#')
      throw InputError(where + " has a stray quote", "put one pair around the whole value");
    return text.substr(1, close - 1);
  }
  if (text.starts_with('#')) return {};
  return trim_blanks(text.substr(0, std::min({text.find(" #"), text.find("\t#"), text.find("\u00a0#")})));
}

}  // namespace

std::vector<ConfigEntry> parse_config(std::string_view text, const std::string& file_name) {
  std::vector<ConfigEntry> entries;
  int number = 0;
  for (const std::string& raw : text_lines(text, file_name)) {
    const std::string where = fmt::format("{}, line {}", file_name, ++number);
    const std::string_view line = trim_blanks(raw);
    if (line.empty() || line[0] == '#' || line[0] == ';') continue;
    const auto equals = line.find('=');
    if (equals == std::string_view::npos || equals == 0) {
      throw InputError(fmt::format("{} is not a setting: {:.80}", where, line), "write it as: name = value");
    }
    std::string key = core::lower_case(trim_blanks(line.substr(0, equals)));
    std::ranges::replace(key, '_', '-');
    if (std::ranges::find(entries, key, &ConfigEntry::key) != entries.end()) {
      throw InputError(fmt::format("{} sets {:.80} a second time", where, key), "keep one of the two lines");
    }
    entries.push_back({key, std::string(value_of(trim_blanks(line.substr(equals + 1)), where)), where});
  }
  return entries;
}

std::vector<ConfigEntry> read_config(const Path& path) { return parse_config(read_text_file(path, 1), path.string()); }

bool parse_switch(std::string_view text, const std::string& what) {
  if (const auto value = switch_value(text)) return *value;
  throw InputError(fmt::format("{} is '{:.80}'", what, text), "write true or false");
}

}  // namespace gputrain::cli
