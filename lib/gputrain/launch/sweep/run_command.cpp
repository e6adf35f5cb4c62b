#include "gputrain/launch/sweep/run_command.h"

#include <algorithm>
#include <map>
#include <set>

#include "gputrain/cli/config_file.h"
#include "gputrain/cli/switch_value.h"
#include "gputrain/core/error.h"
#include "gputrain/core/log.h"
#include "gputrain/core/text.h"
#include "gputrain/launch/invocation.h"
#include "gputrain/launch/rerun/argument_change.h"
#include "gputrain/launch/rerun/own_outputs.h"

namespace gputrain::sweep {

namespace {

constexpr std::string_view kHydraDirectory = "hydra.run.dir=";

/// Where `word` has {name}. With a dollar sign before it, that is a variable of the shell or of Hydra.
std::size_t find_place(const std::string& word, const std::string& name, std::size_t from = 0) {
  std::size_t at = word.find("{" + name + "}", from);
  while (at != std::string::npos && at > 0 && word[at - 1] == '$') at = word.find("{" + name + "}", at + 1);
  return at;
}

bool has_place(const Command& program, const std::string& name) {
  return std::ranges::any_of(program, [&](const auto& word) { return find_place(word, name) != std::string::npos; });
}

/// The characters that a shell would not take as text after `script`. A space only divides words, which may be meant.
std::string_view special_after(std::string_view script) {
  char quote = 0;
  for (std::size_t at = 0; at < script.size(); ++at) {
    const char c = script[at];
    if (c == '\\' && quote != '\'') ++at;
    if ((c == '"' || c == '\'') && (quote == 0 || quote == c)) quote = quote == 0 ? c : '\0';
  }
  return quote == '\'' ? "'" : quote == '"' ? "\"$`\\" : "\"'$`\\;&|<>(){*\n";
}

void require_text_in_shell(std::string_view before, const std::string& name, const std::string& value) {
  const std::string_view special = special_after(before);
  const bool is_bare = special.ends_with('\n');
  const bool is_comment = is_bare && (" " + value).find(" #") != std::string::npos;
  if (!is_comment && value.find_first_of(special) == std::string::npos) return;
  throw InputError(
      fmt::format("the shell would change the value '{:.80}' of {}", value, name),
      fmt::format("hand it to the shell as an argument, as in: sh -c 'python train.py --{0} \"$1\"' sh {{{0}}}", name));
}

/// In one pass, so that a value is never taken for a place.
Command fill_places(const Command& program, const Settings& values) {
  const launch::Invocation call = launch::parse_invocation(program);
  Command filled;
  for (const std::string& word : program) {
    std::map<std::size_t, const Settings::value_type*> places;
    for (const auto& setting : values) {
      for (auto at = find_place(word, setting.first); at != std::string::npos;
           at = find_place(word, setting.first, at + 1))
        places[at] = &setting;
    }
    std::string text;
    std::size_t done = 0;
    for (const auto& [at, setting] : places) {
      text += word.substr(done, at - done);
      if (call.kind == launch::Invocation::Kind::shell_text && word == call.entry)
        require_text_in_shell(text, setting->first, setting->second);
      text += setting->second;
      done = at + setting->first.size() + 2;
    }
    const bool is_switched_off = text.empty() && done == word.size() && word.starts_with("{--");
    if (!is_switched_off) filled.push_back(text + word.substr(done));
  }
  return filled;
}

/// Lists, dictionaries, functions, interpolations and quotes are Hydra's own. Other text may need quotes.
std::string for_hydra(const std::string& value) {
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || std::string_view("_/-+.$%*@?|: ").find(static_cast<char>(c)) != std::string::npos;
  };
  const bool is_its_own = value.find_first_of("[{\"'") == 0 || value.ends_with(')');
  const bool interpolates = value.find("${") != std::string::npos && value.find_first_of("=,#") == std::string::npos;
  if (is_its_own || interpolates || (!value.empty() && std::ranges::all_of(value, is_plain))) return value;
  return "'" + core::replace_all(value, "'", "\\'") + "'";
}

std::string_view override_name(std::string_view word) {
  word = word.substr(0, word.find('='));
  return word.substr(std::min(word.find_first_not_of('+'), word.size()));
}

/// Returns false if the program takes no such override.
bool set_override(Command& program, const std::string& name, const std::string& value,
                  const ProgramInterface& interface) {
  const std::string text = interface.uses_hydra || name[0] == '+' ? for_hydra(value) : value;
  if (!interface.takes_overrides && name[0] != '+') return false;
  const auto given = std::find_if(program.rbegin(), program.rend(), [&](const std::string& word) {
    return word.find('=') != std::string::npos && override_name(word) == override_name(name);
  });
  if (given == program.rend())
    program.push_back(name + "=" + text);
  else
    *given = (name[0] == '+' ? name : given->substr(0, given->find('='))) + "=" + text;
  return true;
}

/// Whether the command has `option` with no value after it.
bool has_bare(const Command& program, const std::string& option) {
  const auto found = std::ranges::find(program, option);
  return found != program.end() && (found + 1 == program.end() || found[1].starts_with("--"));
}

/// Leaves `option` only its first value, which the setting then replaces.
void shorten_list(Command& program, const std::string& option) {
  const auto is_option = [](const std::string& word) { return word.starts_with('-') && !core::parse_number(word); };
  for (auto at = program.begin(); at != program.end(); ++at) {
    if (*at != option) continue;
    const auto end = std::find_if(at + 1, program.end(), is_option);
    if (end - at > 2) program.erase(at + 2, end);
  }
}

void set_option(Command& program, const std::string& name, const std::string& value,
                const ProgramInterface& interface) {
  using Option = ProgramInterface::OptionKind;
  const std::string option = "--" + name;
  const std::optional<bool> is_on = cli::switch_value(value);
  if (interface.kind_of(option) == Option::list) shorten_list(program, option);
  const bool is_bare = has_bare(program, option);
  const Option kind = is_on ? interface.kind_of(option) : Option::other;
  if (kind == Option::bool_of_text && is_on == false) {
    throw InputError(fmt::format("the script reads {} with type=bool, which takes '{}' for true", option, value),
                     "write action=\"store_true\" there in its place");
  }
  const bool is_flag = kind == Option::flag || kind == Option::flag_with_opposite ||
                       (is_bare && is_on && !interface.switches_take_values);
  if (is_flag || is_bare) std::erase(program, option);
  if (is_flag) {
    if (is_on == true) program.push_back(option);
    if (is_on == false && kind == Option::flag_with_opposite) program.push_back("--no-" + name);
    return;
  }
  program = launch::option_in(program, option) ? launch::with_option(program, option, value)
                                               : core::concatenated(program, {option, value});
}

void refuse_places_in_values(const Settings& settings) {
  for (const auto& [name, value] : settings) {
    for (const auto& [other, unused] : settings) {
      if (find_place(value, other) == std::string::npos) continue;
      throw InputError(fmt::format("the value of {} holds {{{}}}, which is filled in only in the command", name, other),
                       fmt::format("write it there, as in: --{0} run-{{{1}}} --{1} {{{1}}}", name, other));
    }
  }
}

/// Whether {name} only seems to label the run, as in `--out results/{lr}`, so that nothing trains with its value.
bool is_only_a_label(const Command& words, const std::string& name, const ProgramInterface& interface) {
  const std::string place = "{" + name + "}";
  const bool is_declared = interface.kind_of("--" + name) != ProgramInterface::OptionKind::undeclared;
  for (std::size_t i = 0; i < words.size(); ++i) {
    const std::string& word = words[i];
    if (word == "--" + name || word.starts_with("--" + name + "=")) return false;
    if (find_place(word, name) == std::string::npos) continue;
    const std::size_t equals = word.find('=');
    const bool has_name = equals < word.find('/');
    if (word.substr(has_name ? equals + 1 : 0) == place) return false;
    const bool is_output =
        has_name ? launch::names_output(launch::setting_name(word))
                 : i > 0 && words[i - 1].starts_with('-') && launch::names_output(launch::setting_name(words[i - 1]));
    if (!is_output && !is_declared) return false;
  }
  return true;
}

}  // namespace

Command with_settings(const Command& program, const Settings& settings, const ProgramInterface& interface) {
  refuse_places_in_values(settings);
  Settings values = settings;
  for (const auto& [name, value] : settings) {
    if (has_place(program, "--" + name))
      values.emplace_back("--" + name, cli::parse_switch(value, "the switch " + name) ? "--" + name : "");
  }
  Command command = fill_places(program, values);
  bool has_added = false;
  for (const auto& [name, value] : settings) {
    if (has_place(program, name) || has_place(program, "--" + name)) continue;
    if (!interface.deaf_because.empty()) {
      throw InputError(fmt::format("the setting {} cannot reach the program: {}", name, interface.deaf_because),
                       fmt::format("let it read its arguments, or write {{{0}}} where the value belongs, as in: "
                                   "env VALUE={{{0}}} PROGRAM",
                                   name));
    }
    has_added = true;
    if (!set_override(command, name, value, interface)) set_option(command, name, value, interface);
  }
  // Hydra names its own folder by the second, so runs that start together would share one.
  const auto names_directory = [](const std::string& word) { return word.find(kHydraDirectory) != std::string::npos; };
  if (interface.uses_hydra && has_added && !interface.needs_plain_directory &&
      std::ranges::none_of(command, names_directory))
    command.push_back(std::string(kHydraDirectory) + "${oc.env:GPUTRAIN_RUN_DIR}");
  return command;
}

Command with_directory(const Command& program, const Path& directory) {
  Command command = program;
  for (std::string& word : command) {
    if (word.starts_with(kHydraDirectory)) word = core::replace_all(word, "{run_dir}", "${oc.env:GPUTRAIN_RUN_DIR}");
  }
  return fill_places(command, {{"run_dir", directory}});
}

void check_places(const Command& program, const std::vector<Settings>& runs, const ProgramInterface& interface) {
  std::set<std::string> names;
  for (const Settings& settings : runs) {
    for (const auto& [name, value] : settings) names.insert(name);
  }
  const std::string line = core::join(program, " ");
  for (const std::string& name : names) {
    if (!interface.takes_overrides && line.find("${" + name + "}") != std::string::npos) {
      core::log_warning(fmt::format("the program gets ${{{}}} as it is written", name),
                        fmt::format("for the value of the setting, write {{{}}}, with no dollar sign", name));
    }
    if (!has_place(program, name) && !has_place(program, "--" + name)) continue;
    for (const Settings& settings : runs) {
      if (std::ranges::count(settings, name, &Settings::value_type::first) > 0) continue;
      throw InputError(
          fmt::format("the command has {{{}}}, but the run '{:.80}' has no such setting", name, describe(settings)),
          "give it on each line of the list");
    }
    if (has_place(program, name) && is_only_a_label(core::words_of(line), name, interface)) {
      const std::string setting = interface.takes_overrides ? name + "=" : "--" + name + " ";
      core::log_warning(fmt::format("the program gets no {0} of its own, since the setting goes only to {{{0}}}", name),
                        fmt::format("to train with each value, add {}{{{}}} to the command", setting, name));
    }
    const auto fixed = launch::option_in(program, "--" + name);
    if (fixed && fixed->find('{') == std::string::npos) {
      core::log_warning(fmt::format("every run gets --{0} {1}, since the setting goes only to {{{0}}}", name, *fixed),
                        fmt::format("to vary that option too, write --{0} {{{0}}}", name));
    }
  }
}

}  // namespace gputrain::sweep
