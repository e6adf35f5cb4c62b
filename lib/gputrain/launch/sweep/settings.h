#pragma once

#include <string>
#include <utility>
#include <vector>

// Reads what the user has typed for --set and --list.
namespace gputrain::sweep {

inline constexpr std::size_t kMaxRuns = 10000;
void require_few_enough(std::size_t runs);

/// The names and values of one run, in the order given.
using Settings = std::vector<std::pair<std::string, std::string>>;

/// Hydra reads quotes itself, and they tell it that "1" is text.
enum class Quotes { removed, kept };

/// One --set.
struct Axis {
  std::string name;
  std::vector<std::string> values;
};

/// Commas inside brackets or quotes do not divide values. Quotes are a part of the value, unless they guard a comma.
Axis parse_axis(const std::string& text, Quotes quotes);

/// One run a line, as in: lr=0.1 layers=[8, 8] tag="first try"  # a comment
std::vector<Settings> parse_list(const std::string& text, const std::string& file_name, Quotes quotes);

/// "lr=0.1 tag='first try'".
std::string describe(const Settings& settings);

}  // namespace gputrain::sweep
