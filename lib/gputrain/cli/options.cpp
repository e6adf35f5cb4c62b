#include "gputrain/cli/options.h"

#include <algorithm>
#include <boost/program_options/options_description.hpp>
#include <boost/program_options/parsers.hpp>
#include <boost/program_options/value_semantic.hpp>
#include <fmt/format.h>
#include <functional>
#include <sstream>

#include "gputrain/cli/switch_value.h"
#include "gputrain/core/error.h"
#include "gputrain/core/text.h"

namespace gputrain::cli {

namespace {

namespace po = boost::program_options;

constexpr const char* kSwitchWithValue = "switch with value";

po::options_description describe(const std::vector<Option>& options) {
  constexpr unsigned kWidth = 110;
  po::options_description description("Options", kWidth, kWidth / 2);
  for (const Option& option : options) {
    const std::string help =
        option.default_value.empty() ? option.help : fmt::format("{} (default: {})", option.help, option.default_value);
    if (option.value.empty()) {
      description.add_options()(option.name.c_str(), help.c_str());
    } else {
      description.add_options()(option.name.c_str(), po::value<std::string>()->value_name(option.value), help.c_str());
    }
  }
  return description;
}

// A program's own options follow its name, so from there on all words are positional. Boost also shows this single
// words, to ask whether they are options.
std::vector<po::option> program_and_arguments(std::vector<std::string>& words) {
  std::vector<po::option> rest;
  if (words.size() < 2 || (words[0].size() > 1 && words[0][0] == '-')) return rest;
  for (const std::string& word : std::exchange(words, {}))
    rest.emplace_back("", std::vector{word}).position_key = INT_MAX;
  return rest;
}

// "--recompute false" or "--recompute=false", which is what a sweep writes. Boost refuses a value for a switch, so it
// is handed one that it does not know.
std::vector<po::option> switch_with_value(const std::vector<Option>& options, std::vector<std::string>& words) {
  const std::size_t equals = words[0].find('=');
  const auto option = std::ranges::find_if(options, [&](const Option& known) {
    return known.value.empty() && "--" + known.long_name() == words[0].substr(0, equals);
  });
  const bool is_separate = equals == std::string::npos;
  if (option == options.end() || (is_separate && (words.size() < 2 || !switch_value(words[1])))) return {};
  po::option found(kSwitchWithValue, {option->long_name(), is_separate ? words[1] : words[0].substr(equals + 1)});
  words.erase(words.begin(), words.begin() + (is_separate ? 2 : 1));
  return {found};
}

[[noreturn]] void refuse_empty(const std::string& written) {
  throw InputError(written + " has an empty value", "give it one, or leave it out");
}

[[noreturn]] void refuse_without_value(const Option& option, const std::string& written) {
  throw InputError(written + " needs a value", fmt::format("write {} {}", written, option.value));
}

}  // namespace

Option switch_option(const std::string& name, const std::string& help, bool is_on) {
  return is_on ? Option{name, "yes|no", help, "yes"} : Option{name, "", help};
}

std::string help_text(const Usage& usage) {
  std::ostringstream text;
  text << fmt::format("Usage: {} {}\n\n{}\n\n", usage.command, usage.synopsis, usage.summary);
  if (!usage.options.empty()) text << describe(usage.options) << '\n';
  text << "Examples:\n";
  for (const std::string& example : usage.examples) text << "  " << example << '\n';
  return text.str();
}

Arguments::Arguments(Usage usage, const std::vector<std::string>& line) : usage_(std::move(usage)) {
  usage_.options.push_back({"help,h", "", "show this help"});
  try {
    parse(line);
  } catch (const po::error& error) {
    const auto* syntax = dynamic_cast<const po::invalid_syntax*>(&error);
    if (syntax != nullptr && syntax->kind() == po::invalid_syntax::missing_parameter)
      refuse_without_value(*find(syntax->get_option_name().substr(2)), syntax->get_option_name());
    if (syntax != nullptr && syntax->kind() == po::invalid_syntax::empty_adjacent_parameter)
      refuse_empty(syntax->get_option_name());
    throw InputError(error.what(), fmt::format("see `{} --help`", usage_.command));
  }
  if (usage_.rest == Usage::Rest::nothing && !rest_.empty()) {
    throw InputError(fmt::format("unexpected argument '{}'", rest_[0]), fmt::format("see `{} --help`", usage_.command));
  }
}

void Arguments::take(const std::string& written, const std::vector<std::string>& values, bool is_separate) {
  const Option& option = *find(written);
  const std::string text = values.empty() ? "true" : values[0];
  if (is_separate && text.starts_with("--")) refuse_without_value(option, "--" + written);
  if (text.empty()) refuse_empty("--" + written);
  Value& value = values_[option.long_name()];
  if (!option.repeats) value.texts.clear();
  value.texts.push_back(text);
}

void Arguments::parse(const std::vector<std::string>& line) {
  po::options_description description = describe(usage_.options);
  for (const auto& [alias, name] : usage_.aliases) {
    if (const Option* option = find(name)) description.add(describe({{alias, option->value}}));
  }
  // No abbreviations: a later release could make one ambiguous.
  const int style = po::command_line_style::default_style & ~po::command_line_style::allow_guessing;
  po::command_line_parser parser(line);
  parser.options(description).style(style).allow_unregistered();
  if (usage_.rest == Usage::Rest::program) parser.extra_style_parser(program_and_arguments);
  // Where other words may follow the options, the one after a switch is among those.
  if (usage_.rest == Usage::Rest::nothing)
    parser.extra_style_parser(std::bind_front(switch_with_value, usage_.options));
  bool may_take_value = false;
  for (const po::option& found : parser.run().options) {
    if (found.position_key >= 0) {
      rest_.push_back(found.value[0]);
      continue;
    }
    if (found.string_key == kSwitchWithValue) {
      parse_switch(found.value[1], "--" + found.value[0]);
      take(found.value[0], {found.value[1]}, false);
      continue;
    }
    const std::string& word = found.original_tokens.empty() ? found.string_key : found.original_tokens[0];
    if (found.unregistered && !usage_.passes_unknown) refuse_unknown(word.substr(0, word.find('=')));
    if (found.unregistered) unknown_.push_back(word);
    if (!found.unregistered) take(found.string_key, found.value, found.original_tokens.size() > 1);
    may_take_value = found.unregistered && found.value.empty();
  }
  // Only "--" can tell the value of an unknown option from the program, as in: --mail-type END -- python train.py
  if (!may_take_value || std::ranges::count(rest_, "--") == 0 || line[line.size() - rest_.size() - 1] == "--") return;
  const std::vector<std::string> words = std::exchange(rest_, {});
  unknown_.back() += (unknown_.back().starts_with("--") ? "=" : "") + words[0];
  parse({words.begin() + 1, words.end()});
}

const Option* Arguments::find(const std::string& name) const {
  const auto alias = usage_.aliases.find(name);
  const std::string& wanted = alias == usage_.aliases.end() ? name : alias->second;
  const auto found = std::ranges::find_if(usage_.options, [&](const Option& option) {
    return option.long_name() == wanted || option.name.ends_with("," + wanted);
  });
  return found == usage_.options.end() ? nullptr : &*found;
}

bool Arguments::accepts(const std::string& name) const { return find(name) != nullptr; }

void Arguments::refuse_unknown(const std::string& written) const {
  std::vector<std::string> names;
  names.reserve(usage_.options.size());
  for (const Option& option : usage_.options) names.push_back("--" + option.long_name());
  throw InputError(
      fmt::format("unknown option {:.200}", written),
      fmt::format("{}see `{} --help`{}", core::did_you_mean(written.substr(0, written.find(' ')), names),
                  usage_.command,
                  usage_.rest == Usage::Rest::program ? "; the program's own options go after its name" : ""));
}

void Arguments::fill(const std::vector<ConfigEntry>& entries) {
  for (const ConfigEntry& entry : entries) {
    const Option* option = find(entry.key);
    if (option == nullptr) refuse_unknown(fmt::format("--{} in {}", entry.key, entry.where));
    const auto texts = option->repeats ? core::words_of(entry.value) : std::vector{entry.value};
    values_.try_emplace(option->long_name(), Value{texts, entry.where});
  }
}

void Arguments::set(const std::string& name, std::string value) { values_[name] = {{std::move(value)}, ""}; }

std::string Arguments::label(const std::string& name) const {
  const auto found = values_.find(name);
  return found == values_.end() || found->second.where.empty() ? "--" + name
                                                               : fmt::format("{} ({})", name, found->second.where);
}

bool Arguments::flag(const std::string& name) const { return has(name) && parse_switch(text(name), label(name)); }

std::vector<std::string> Arguments::all(const std::string& name) const {
  return has(name) ? values_.at(name).texts : std::vector<std::string>{};
}

std::string Arguments::text(const std::string& name) const {
  if (has(name)) return core::join(all(name), " ");
  const Option* option = find(name);
  return option == nullptr ? "" : option->default_value;
}

std::string Arguments::choice(const std::string& name, const std::vector<std::string>& choices) const {
  std::string value = core::lower_case(text(name));
  if (std::ranges::find(choices, value) != choices.end()) return value;
  throw InputError(fmt::format("{} is '{:.80}'", label(name), text(name)),
                   fmt::format("{}choose one of: {}", core::did_you_mean(value, choices), core::join(choices, ", ")));
}

std::optional<std::int64_t> Arguments::integer(const std::string& name, std::int64_t min, std::int64_t max) const {
  if (!has(name) && text(name).empty()) return std::nullopt;
  const auto value = core::parse_integer(core::trim(text(name)));
  if (value && *value >= min && *value <= max) return value;
  throw InputError(fmt::format("{} is '{:.80}'", label(name), text(name)),
                   fmt::format("give a whole number from {} to {}", min, max));
}

std::optional<double> Arguments::number(const std::string& name, double min, double max) const {
  if (!has(name) && text(name).empty()) return std::nullopt;
  const auto value = core::parse_number(core::trim(text(name)));
  if (value && *value >= min && *value <= max) return value;
  throw InputError(fmt::format("{} is '{:.80}'", label(name), text(name)),
                   fmt::format("give a number from {:g} to {:g}, with a point before any decimals", min, max));
}

std::optional<Seconds> Arguments::duration(const std::string& name) const {
  if (!has(name) && text(name).empty()) return std::nullopt;
  return core::parse_duration(text(name), label(name));
}

}  // namespace gputrain::cli
