#include "gputrain/launch/sweep/settings.h"

#include <algorithm>
#include <fmt/format.h>

#include "gputrain/cli/text_file.h"
#include "gputrain/core/error.h"
#include "gputrain/core/text.h"

namespace gputrain::sweep {

namespace {

constexpr auto kNowhere = std::string_view::npos;
constexpr std::string_view kNoBreakSpace = "\u00a0";

bool is_one_of(char c, std::string_view choices) { return choices.find(c) != kNowhere; }

bool is_quoted(std::string_view value) { return !value.empty() && is_one_of(value[0], "\"'"); }

std::string_view without_quotes(std::string_view value) {
  return is_quoted(value) && value.find(value[0], 1) == value.size() - 1 ? value.substr(1, value.size() - 2) : value;
}

/// A line that was pasted from a web page or a mail often has no-break spaces.
std::size_t blank_length(std::string_view text) {
  if (text.starts_with(kNoBreakSpace)) return kNoBreakSpace.size();
  return !text.empty() && is_one_of(text[0], " \t\f\v") ? 1 : 0;
}

std::string_view after_blanks(std::string_view text) {
  while (const std::size_t length = blank_length(text)) text.remove_prefix(length);
  return text;
}

/// The length of the value that `text` starts with; `kNowhere` if one of its brackets or quotes is never closed.
std::size_t value_length(std::string_view text, bool ends_at_comma) {
  int depth = 0;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (depth == 0 && (ends_at_comma ? c == ',' : blank_length(text.substr(at)) > 0)) return at;
    // In "it's" there is only an apostrophe.
    if (is_one_of(c, "\"'") && (at == 0 || (depth > 0 && is_one_of(text[at - 1], "[{(,: ")))) {
      at = text.find(c, at + 1);
      if (at == kNowhere) return kNowhere;
    }
    if (is_one_of(c, "[{(")) ++depth;
    if (is_one_of(c, "]})") && depth > 0) --depth;
  }
  return depth == 0 ? text.size() : kNowhere;
}

/// Takes "NAME=" from the front of `text`. The name is empty if there is none.
std::string take_name(std::string_view& text) {
  std::size_t length = 0;
  while (length < text.size() && blank_length(text.substr(length)) == 0 && !is_one_of(text[length], "=,;\"'{}"))
    ++length;
  const std::string_view rest = after_blanks(text.substr(length));
  if (!rest.starts_with('=')) return "";
  const std::string_view name = text.substr(0, length);
  text = rest.substr(1);
  return std::string(name.substr(name.starts_with("--") ? 2 : 0));
}

bool starts_with_setting(std::string_view text) { return !take_name(text).empty(); }

void refuse_curly_quotes(std::string_view value, const std::string& where) {
  if (value.starts_with("\u201c") || value.starts_with("\u2018"))
    throw InputError(where + " has curly quotes", "use straight quotes, or none");
}

std::string take_list_value(std::string_view& line, const std::string& where, Quotes quotes) {
  const bool stands_apart = blank_length(line) > 0;
  line = after_blanks(line);
  refuse_curly_quotes(line, where);
  const std::size_t length = value_length(line, false);
  if (length == kNowhere)
    throw InputError(where + " has a bracket or quote that is not closed", "close it, or put the value in quotes");
  const bool is_missing = stands_apart && (line.starts_with('#') || starts_with_setting(line));
  std::string_view value = line.substr(0, length);
  line.remove_prefix(length);
  if (value.ends_with(',') || value.ends_with(';')) value.remove_suffix(1);
  if (value.empty() || is_missing) throw InputError(where + " has no value", "write NAME=VALUE, or \"\" for no text");
  if (is_quoted(value) && without_quotes(value) == value)
    throw InputError(where + " has a stray quote", "put one pair around the whole value");
  const auto separator = value.find_first_of(",;=[{(\"'");
  if (separator != kNowhere && is_one_of(value[separator], ",;") && starts_with_setting(value.substr(separator + 1))) {
    throw InputError(fmt::format("{} is '{:.80}', which may be one value or several settings", where, value),
                     "put a space between settings, or quotes around the value");
  }
  return std::string(quotes == Quotes::kept ? value : without_quotes(value));
}

Settings parse_line(std::string_view line, const std::string& where, Quotes quotes) {
  Settings settings;
  while (!(line = after_blanks(line)).empty() && line[0] != '#') {
    const std::string_view written = line;
    const std::string name = take_name(line);
    if (name.empty()) {
      throw InputError(fmt::format("{}: '{:.80}' is not a setting", where, written),
                       "write NAME=VALUE, and put a value that has spaces in quotes");
    }
    if (std::ranges::count(settings, name, &Settings::value_type::first) > 0)
      throw InputError(fmt::format("{} sets {:.80} twice", where, name), "give each run a line of its own");
    settings.emplace_back(name, take_list_value(line, fmt::format("{}: {:.80}", where, name), quotes));
  }
  return settings;
}

}  // namespace

void require_few_enough(std::size_t runs) {
  if (runs > kMaxRuns) throw InputError(fmt::format("the sweep has over {} runs", kMaxRuns), "try fewer values");
}

Axis parse_axis(const std::string& text, Quotes quotes) {
  const std::string where = fmt::format("--set {:.80}", text);
  std::string_view rest = text;
  Axis axis{.name = take_name(rest)};
  if (axis.name.empty()) throw InputError(fmt::format("'{:.80}' is not a setting", text), "write NAME=VALUE,VALUE");
  for (bool has_more = true; has_more;) {
    rest = after_blanks(rest);
    refuse_curly_quotes(rest, where);
    std::size_t length = value_length(rest, true);
    if (length == kNowhere && rest.find(',') != kNowhere) {
      throw InputError(where + " has a bracket or quote that is not closed",
                       "close it, and put the whole setting in quotes for the shell");
    }
    length = std::min(length, rest.size());
    if (axis.values.emplace_back(core::trim(rest.substr(0, length))).empty())
      throw InputError(where + " has an empty value", "write NAME=VALUE,VALUE, with no space after a comma");
    has_more = length < rest.size();
    rest.remove_prefix(length + (has_more ? 1 : 0));
  }
  const auto guards_comma = [](const std::string& value) { return is_quoted(value) && value.find(',') != kNowhere; };
  if (quotes == Quotes::removed && std::ranges::any_of(axis.values, guards_comma)) {
    for (std::string& value : axis.values) value = std::string(without_quotes(value));
  }
  return axis;
}

std::vector<Settings> parse_list(const std::string& text, const std::string& file_name, Quotes quotes) {
  std::vector<Settings> runs;
  int number = 0;
  for (const std::string& line : cli::text_lines(text, file_name)) {
    Settings settings = parse_line(line, fmt::format("{}, line {}", file_name, ++number), quotes);
    if (!settings.empty()) runs.push_back(std::move(settings));
    require_few_enough(runs.size());
  }
  if (runs.empty()) throw InputError(file_name + " lists no runs", "write one on each line, as in: lr=0.1 seed=2");
  return runs;
}

std::string describe(const Settings& settings) {
  std::vector<std::string> words;
  for (const auto& [name, value] : settings) {
    const bool needs_quotes = value.empty() || value_length(value, false) != value.size();
    words.push_back(name + "=" + (needs_quotes ? core::shell_quote(value) : value));
  }
  return core::join(words, " ");
}

}  // namespace gputrain::sweep
