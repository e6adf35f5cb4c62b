#include "gputrain/runs/provenance.h"

#include <algorithm>
#include <array>

#include "gputrain/core/error.h"
#include "gputrain/core/text.h"

namespace gputrain::runs {

namespace {

Json git_state(const Environment& environment) {
  if (!core::find_program("git", environment)) return nullptr;
  try {
    // Gives the commit, with "-dirty" if tracked files differ from it.
    const auto answer = core::run_command(
        {"git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"}, environment,
        Seconds(5));
    if (answer.code == 0) return std::string(core::trim(answer.output));
  } catch (const Error&) {
    return "unknown (git did not answer)";
  }
  return nullptr;
}

}  // namespace

bool is_secret_name(const std::string& name) {
  constexpr std::array kHints = {"token", "secret", "passw", "_key", "apikey", "_pass", "_jwt"};
  const std::string lower = core::lower_case(name);
  const auto has = [&](const char* hint) { return lower.find(hint) != std::string::npos; };
  return std::ranges::any_of(kHints, has) && !has("tokenizer");
}

bool is_secret(const std::string& name, const std::string& value) {
  constexpr std::size_t kShortestSecret = 8;
  return value.size() >= kShortestSecret && value[0] != '/' && is_secret_name(name);
}

std::string without_secrets(std::string text, const Environment& environment) {
  for (const auto& [name, value] : environment.variables()) {
    if (text.find(value) != std::string::npos && is_secret(name, value))
      text = core::replace_all(text, value, "${" + name + "}");
  }
  return text;
}

Command command_without_secrets(Command command, const Environment& environment) {
  for (std::string& word : command) word = without_secrets(word, environment);
  return command;
}

Json provenance(const Command& command, const Environment& environment) {
  return {{"command", command_without_secrets(command, environment)},
          {"directory", std::filesystem::current_path().string()},
          {"git_commit", git_state(environment)}};
}

}  // namespace gputrain::runs
