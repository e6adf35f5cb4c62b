#include "gputrain/launch/sweep/search.h"

#include <algorithm>
#include <cmath>
#include <fmt/format.h>
#include <set>

#include "gputrain/core/error.h"
#include "gputrain/core/random.h"
#include "gputrain/core/text.h"
#include "gputrain/formats/checksum.h"

namespace gputrain::sweep {

namespace {

constexpr const char* kRangeForms = "write uniform:0..0.5, log:1e-5..1e-2 or int:2..8, with the lower end first";

/// "log:1e-5..1e-2".
struct Range {
  std::string scale;
  double low = 0;
  double high = 0;
};

bool names_scale(const std::string& value) {
  return value.starts_with("uniform:") || value.starts_with("log:") || value.starts_with("int:");
}

std::optional<Range> range_in(const std::string& value) {
  const auto dots = value.find("..");
  if (dots == std::string::npos) return std::nullopt;
  const std::size_t start = value.rfind(':', dots) + 1;
  const auto low = core::parse_number(value.substr(start, dots - start));
  const auto high = core::parse_number(value.substr(dots + 2));
  if (!low || !high) return std::nullopt;
  return Range{value.substr(0, value.find(':')), *low, *high};
}

void check_range(const std::string& name, const std::string& value) {
  const auto range = range_in(value);
  if (!range && !names_scale(value)) return;
  const auto is_whole = [](double end) { return end == std::floor(end) && std::abs(end) < 0x1p53; };
  const bool is_right = range && names_scale(value) && range->low < range->high &&
                        std::isfinite(range->high - range->low) && (range->scale != "log" || range->low > 0) &&
                        (range->scale != "int" || (is_whole(range->low) && is_whole(range->high)));
  if (!is_right) throw InputError(fmt::format("the range of {:.80} is '{:.80}'", name, value), kRangeForms);
}

std::string draw_from(const Range& range, core::Random& dice) {
  if (range.scale == "int") {
    const auto low = static_cast<std::int64_t>(range.low);
    return std::to_string(low + dice.below(static_cast<std::int64_t>(range.high) - low + 1));
  }
  const double value = range.scale == "log" ? std::exp(dice.uniform(std::log(range.low), std::log(range.high)))
                                            : dice.uniform(range.low, range.high);
  // Few digits make a short name, and hide the last bits of exp, in which machines differ. A narrow range needs more.
  constexpr int kDigits = 4;
  const double narrowness = std::max(std::abs(range.low), std::abs(range.high)) / (range.high - range.low);
  const std::string text = fmt::format("{:.{}g}", value, kDigits + static_cast<int>(std::log10(narrowness)));
  const double rounded = core::parse_number(text).value_or(value);
  const double inside = std::clamp(rounded, range.low, range.high);
  return inside == rounded ? text : fmt::format("{}", inside);
}

std::string draw_value(const Axis& axis, std::int64_t seed, std::int64_t number) {
  const std::string checksum = formats::checksum_of(fmt::format("{} {} {}", seed, number, axis.name));
  core::Random dice(std::stoull(checksum.substr(0, 16), nullptr, 16));
  const std::string& value = axis.values[dice.below(std::ssize(axis.values))];
  const auto range = range_in(value);
  return range ? draw_from(*range, dice) : value;
}

std::vector<Settings> draw(const std::vector<Axis>& axes, const RandomSearch& search) {
  if (axes.empty()) throw InputError("--random has nothing to draw from", "add --set lr=log:1e-5..1e-2, or the like");
  for (const Axis& axis : axes) {
    for (const std::string& value : axis.values) check_range(axis.name, value);
  }
  // The last of N equally likely combinations is missed in this many times N draws with a chance of e^-30.
  constexpr std::int64_t kPatience = 30;
  std::vector<Settings> drawn;
  std::set<Settings> seen;
  for (std::int64_t number = 0; std::ssize(drawn) < search.draws; ++number) {
    if (number == kPatience * search.draws) {
      throw InputError(fmt::format("--random is {}, but the settings give only {}", search.draws,
                                   core::counted(std::ssize(drawn), "different run")),
                       "ask for fewer, or leave --random out to try each combination");
    }
    Settings settings;
    for (const Axis& axis : axes) settings.emplace_back(axis.name, draw_value(axis, search.seed, number));
    if (seen.insert(settings).second) drawn.push_back(std::move(settings));
  }
  return drawn;
}

std::vector<Settings> product(const std::vector<Settings>& first, const std::vector<Settings>& second) {
  require_few_enough(first.size() * second.size());
  std::vector<Settings> both;
  for (const Settings& one : first) {
    for (const Settings& other : second) std::ranges::copy(other, std::back_inserter(both.emplace_back(one)));
  }
  return both;
}

std::vector<Settings> each_value(const Axis& axis) {
  std::vector<Settings> all;
  for (const std::string& value : axis.values) {
    if (names_scale(value) && range_in(value)) {
      throw InputError(fmt::format("{:.80} has the range '{:.80}', which needs a random search", axis.name, value),
                       "add --random N, where N is the number of runs");
    }
    all.push_back({{axis.name, value}});
  }
  return all;
}

}  // namespace

std::vector<Settings> expand(const std::vector<Settings>& list, const std::vector<Axis>& axes,
                             const std::optional<RandomSearch>& random) {
  if (list.empty() && axes.empty())
    throw InputError("the sweep has no settings", "give --set NAME=VALUE,VALUE or --list FILE");
  std::set<std::string> names;
  for (const Settings& settings : list) {
    for (const auto& [name, value] : settings) names.insert(name);
  }
  for (const Axis& axis : axes) {
    if (!names.insert(axis.name).second)
      throw InputError(fmt::format("the sweep sets {:.80} twice", axis.name), "give all its values in one place");
  }
  std::vector<Settings> runs = list.empty() ? std::vector<Settings>(1) : list;
  if (random) return product(runs, draw(axes, *random));
  for (const Axis& axis : axes) runs = product(runs, each_value(axis));
  return runs;
}

}  // namespace gputrain::sweep
