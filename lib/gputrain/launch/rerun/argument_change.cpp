#include "gputrain/launch/rerun/argument_change.h"

#include <algorithm>
#include <fmt/format.h>

#include "gputrain/core/error.h"
#include "gputrain/core/text.h"
#include "gputrain/launch/invocation.h"

namespace gputrain::launch {

namespace {

bool is_numeral(const std::string& word) { return core::parse_number(word).has_value(); }

bool is_option_word(const std::string& word) {
  return word.size() > 1 && word[0] == '-' && !is_numeral(word) && word.find(' ') >= word.find('=');
}

// NAME=VALUE, as Hydra and `env` take it.
bool is_override(const std::string& word) {
  const std::string name = word.substr(0, word.find('='));
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || std::string_view("_-./@+~").find(static_cast<char>(c)) != std::string_view::npos;
  };
  return !name.empty() && name[0] != '-' && std::ranges::all_of(name, is_plain) &&
         (name.size() < word.size() || (name[0] == '~' && name.find('/') == std::string::npos));
}

// An option with the words that follow it, one NAME=VALUE, or a word that belongs to neither.
struct Setting {
  Command words;

  bool is_named() const { return words[0] != "--" && (is_option_word(words[0]) || is_override(words[0])); }
  std::string name() const { return is_named() ? setting_name(words[0]) : ""; }
  bool is_joined() const { return words[0].find('=') != std::string::npos; }
  std::string spelling() const { return words[0].substr(0, words[0].find('=')); }
  Command values() const {
    return is_joined() ? Command{words[0].substr(words[0].find('=') + 1)} : Command(words.begin() + 1, words.end());
  }
  /// "lr" for --set lr=0.1.
  std::string inner_name() const {
    const Command all = values();
    return is_option_word(words[0]) && all.size() == 1 && is_override(all[0]) ? setting_name(all[0]) : "";
  }
};

std::vector<Setting> settings_in(const Command& words) {
  std::vector<Setting> settings;
  for (const std::string& word : words) {
    const Setting* last = settings.empty() ? nullptr : &settings.back();
    const bool is_open = last != nullptr && last->is_named() && is_option_word(last->words[0]) && !last->is_joined();
    if (is_open && !is_option_word(word) && (last->words.size() == 1 || !is_override(word))) {
      settings.back().words.push_back(word);
    } else {
      settings.push_back({{word}});
    }
  }
  return settings;
}

// How many of the words after an option are its value. The others are the program's positional arguments.
std::size_t value_count(const Setting& old, const Setting& given) {
  const Command before = old.values();
  const Command now = given.values();
  if (now.empty()) return 0;
  if (before.size() <= 1) return before.size();
  if (is_numeral(before[0]) && std::ranges::all_of(now, is_numeral))
    return std::ranges::find_if_not(before, is_numeral) - before.begin();
  if (before.size() == now.size()) return before.size();
  if (given.is_joined()) return 1;
  throw InputError(fmt::format("it is unclear which words of `{}` are the old value", core::shell_join(old.words)),
                   fmt::format("write {} to replace the first alone, or add --without {} to replace them all",
                               core::shell_quote(old.spelling() + "=" + now[0]), old.name()));
}

Command in_spelling_of(const Setting& old, const Setting& given) {
  const Command values = given.values();
  const bool has_prefix = given.words[0][0] == '+' || given.words[0][0] == '~' || old.words[0][0] == '~';
  if (has_prefix || (values.size() != 1 && !is_option_word(old.words[0]))) return given.words;
  if (values.size() == 1 && (old.is_joined() || is_option_word(values[0]))) return {old.spelling() + "=" + values[0]};
  return core::concatenated({old.spelling()}, values);
}

class ArgumentEditor {
 public:
  explicit ArgumentEditor(const Command& program) {
    const Invocation call = parse_invocation(program);
    start_.assign(program.begin(), program.end() - std::ssize(call.arguments));
    settings_ = settings_in(call.arguments);
  }

  void drop(const std::string& name) {
    ChangedProgram::Change& change = change_of(name);
    std::erase_if(settings_, [&](const Setting& old) {
      if (old.name() == name) change.before = core::concatenated(change.before, old.words);
      return old.name() == name;
    });
    if (change.before.empty())
      throw InputError(fmt::format("--without names '{:.80}', which the run does not have", name),
                       "`gputrain show RUN` lists its options");
  }

  /// `given` are all of one name, since an option may be repeated.
  void set(const std::vector<Setting>& given) {
    const Setting& first = given[0];
    ChangedProgram::Change& change = change_of(first.inner_name().empty() ? first.name() : first.inner_name());
    if (set_inner(first, change)) return;
    std::vector<Setting> edited;
    for (const Setting& old : settings_) {
      const bool is_pair = !old.inner_name().empty() && !first.inner_name().empty();
      if (old.name() != first.name() || (is_pair && old.inner_name() != first.inner_name())) {
        edited.push_back(old);
        continue;
      }
      const auto end = old.words.begin() + 1 + (old.is_joined() ? 0 : static_cast<int>(value_count(old, first)));
      change.before.insert(change.before.end(), old.words.begin(), end);
      for (const Setting& each : change.now.empty() ? given : std::vector<Setting>{})
        change.now = core::concatenated(change.now, edited.emplace_back(Setting{in_spelling_of(old, each)}).words);
      for (auto word = end; word != old.words.end(); ++word) edited.push_back({{*word}});
    }
    for (const Setting& each : change.now.empty() ? given : std::vector<Setting>{}) {
      edited.insert(std::ranges::find(edited, Command{"--"}, &Setting::words), each);
      change.now = core::concatenated(change.now, each.words);
    }
    settings_ = edited;
  }

  ChangedProgram result() const {
    Command program = start_;
    for (const Setting& setting : settings_) program = core::concatenated(program, setting.words);
    return {program, changes_};
  }

 private:
  ChangedProgram::Change& change_of(const std::string& name) {
    const auto found = std::ranges::find(changes_, name, &ChangedProgram::Change::name);
    return found != changes_.end() && found->now.empty() ? *found : changes_.emplace_back(ChangedProgram::Change{name});
  }

  // A NAME=VALUE may also stand before the program, as in `env LR=0.1`, or after an option, as in `--set lr=0.1`.
  bool set_inner(const Setting& given, ChangedProgram::Change& change) {
    if (!is_override(given.words[0]) || !given.is_joined()) return false;
    const auto replace = [&](std::string& word) {
      if (!is_override(word) || setting_name(word) != given.name()) return;
      change.before.push_back(word);
      word = in_spelling_of({{word}}, given)[0];
      change.now = {word};
    };
    std::ranges::for_each(start_, replace);
    for (Setting& old : settings_) std::for_each(old.words.begin() + 1, old.words.end(), replace);
    return !change.now.empty();
  }

  Command start_;
  std::vector<Setting> settings_;
  std::vector<ChangedProgram::Change> changes_;
};

}  // namespace

std::string setting_name(const std::string& word) {
  const std::string name = word.substr(0, word.find('='));
  return core::replace_all(name.substr(std::min(name.find_first_not_of("-+~"), name.size())), "_", "-");
}

ChangedProgram change_arguments(const Command& program, const Command& words, const std::vector<std::string>& dropped) {
  const Invocation call = parse_invocation(program);
  const auto has = [&](const char* text) { return call.entry.find(text) != std::string::npos; };
  if (call.kind == Invocation::Kind::shell_text && !words.empty() &&
      (call.arguments.empty() || !(has("$@") || has("$*")))) {
    throw InputError("the run's program is a line for the shell, which a new argument would not reach",
                     "copy the command that `gputrain rerun RUN --dry-run` prints, and change it yourself");
  }
  ArgumentEditor editor(program);
  for (const std::string& name : dropped) editor.drop(setting_name(name));
  std::vector<std::vector<Setting>> by_name;
  for (const Setting& given : settings_in(words)) {
    if (!given.is_named())
      throw InputError(fmt::format("the change has '{:.80}', which follows no option", given.words[0]),
                       "write each change as --NAME VALUE, or as NAME=VALUE for Hydra");
    const auto same = std::ranges::find_if(by_name, [&](const auto& group) {
      return group[0].name() == given.name() && group[0].inner_name() == given.inner_name();
    });
    (same == by_name.end() ? by_name.emplace_back() : *same).push_back(given);
  }
  for (const auto& group : by_name) editor.set(group);
  return editor.result();
}

}  // namespace gputrain::launch
