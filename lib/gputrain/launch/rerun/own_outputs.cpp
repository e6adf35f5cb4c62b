#include "gputrain/launch/rerun/own_outputs.h"

#include <algorithm>
#include <fmt/format.h>

#include "gputrain/core/error.h"
#include "gputrain/core/text.h"
#include "gputrain/launch/invocation.h"
#include "gputrain/launch/rerun/argument_change.h"
#include "gputrain/launch/shell_commands.h"

namespace gputrain::launch {

namespace {

struct ArgumentValue {
  /// Empty for a positional argument.
  std::string name;
  /// What stands before the value in its word, such as "--out=".
  std::string prefix;
  std::string text;
};

ArgumentValue value_at(const Command& words, std::size_t index) {
  const std::string& word = words[index];
  const auto equals = word.find('=');
  const bool follows_option =
      index > 0 && words[index - 1].starts_with('-') && words[index - 1].find('=') == std::string::npos;
  if (equals != std::string::npos && word.find('/') > equals)
    return {setting_name(word), word.substr(0, equals + 1), word.substr(equals + 1)};
  if (word.starts_with('-')) return {};
  return {follows_option ? setting_name(words[index - 1]) : "", "", word};
}

bool names_place(const std::string& name) {
  return names_output(name) ||
         std::ranges::any_of(std::array{"dir", "path", "folder", "resume", "ckpt", "checkpoint"},
                             [&](const char* word) { return core::lower_case(name).find(word) != std::string::npos; });
}

Path joined_path(const Path& folder, const Path& inside) { return inside == "." ? folder : folder / inside; }

void check_shell_text(const Command& program, const Path& from) {
  const Invocation call = parse_invocation(program);
  if (call.kind != Invocation::Kind::shell_text) return;
  for (const Command& words : shell_commands(call.entry, {})) {
    for (std::size_t i = 0; i < words.size(); ++i) {
      std::string text = value_at(words, i).text;
      text.erase(0, text.find_first_not_of('>'));
      if (text.empty() || !path_within(text, from)) continue;
      throw InputError(
          fmt::format("the run's line for the shell names {}, so the new run could write into the old one", text),
          "start it with `gputrain run`, and write $GPUTRAIN_RUN_DIR there");
    }
  }
}

}  // namespace

bool names_output(const std::string& name) {
  const auto words = core::words_of(core::replace_all(core::replace_all(core::lower_case(name), "-", " "), ".", " "));
  const auto has_any = [&](const char* list) {
    return std::ranges::find_first_of(words, core::words_of(list)) != words.end();
  };
  if (has_any("init pretrained load from input data teacher")) return false;
  return has_any("o out output outputs outdir logdir savedir rundir workdir save results") ||
         (has_any("run work log logs logging ckpt checkpoint checkpoints exp experiment default") &&
          has_any("dir directory folder root")) ||
         name == "checkpoints";
}

std::optional<Path> path_within(const Path& path, const Path& folder) {
  Path by_name = core::absolute_path(path).lexically_relative(core::absolute_path(folder));
  if (core::stays_inside(by_name)) return by_name;
  std::error_code unreadable;
  const Path real = std::filesystem::weakly_canonical(core::absolute_path(path), unreadable);
  if (unreadable) return std::nullopt;
  const Path by_links =
      real.lexically_relative(std::filesystem::weakly_canonical(core::absolute_path(folder), unreadable));
  return !unreadable && core::stays_inside(by_links) ? std::optional(by_links) : std::nullopt;
}

Command with_moved_folder(Command words, const Path& from, const Path& to) {
  for (std::size_t i = 0; i < words.size() && from != to; ++i) {
    const ArgumentValue value = value_at(words, i);
    const Path inside = Path(value.text).lexically_relative(from);
    if (value.text.starts_with('/') && core::stays_inside(inside))
      words[i] = value.prefix + joined_path(to, inside).string();
  }
  return words;
}

Command with_other_run(Command program, const Path& from, const Path& to, const std::set<std::string>& chosen) {
  check_shell_text(program, from);
  const std::string entry = parse_invocation(program).entry;
  for (std::size_t i = 1; i < program.size(); ++i) {
    const ArgumentValue value = value_at(program, i);
    const auto inside = value.text.empty() || program[i] == entry ? std::nullopt : path_within(value.text, from);
    if (!inside || chosen.contains(value.name) || *inside->begin() == "snapshot" || value.name == "config") continue;
    // A run in ./cnn says nothing about --model cnn.
    if (value.text.find('/') == std::string::npos && !value.name.empty() && !names_place(value.name)) {
      throw InputError(fmt::format("'{}' is the value of {}, and also the old run's directory", value.text, value.name),
                       "name that setting after the two dashes too, with the value that the new run should get");
    }
    program[i] = value.prefix + joined_path(to, *inside).string();
  }
  return program;
}

void check_outputs_are_new(const Command& program, const Path& run, const std::set<std::string>& chosen) {
  for (std::size_t i = 1; i < program.size(); ++i) {
    const ArgumentValue value = value_at(program, i);
    std::error_code missing;
    if (value.text.empty() || chosen.contains(value.name) || !names_output(value.name) ||
        !(std::filesystem::is_directory(value.text, missing) ||
          std::filesystem::is_regular_file(value.text, missing)) ||
        path_within(value.text, run))
      continue;
    const std::string written = value.prefix.empty() ? program[i - 1] + " " : value.prefix;
    throw InputError(
        fmt::format("the old run has {}{}, so the new one could overwrite what is there, or resume from it", written,
                    value.text),
        fmt::format("add {}NEW_PLACE after the two dashes; to share it on purpose, give the same value there",
                    written));
  }
}

}  // namespace gputrain::launch
