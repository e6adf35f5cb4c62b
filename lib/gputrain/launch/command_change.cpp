#include "gputrain/launch/command_change.h"

#include <algorithm>

#include "gputrain/core/log.h"
#include "gputrain/core/text.h"
#include "gputrain/launch/invocation.h"
#include "gputrain/runs/attempts.h"
#include "gputrain/runs/checkpoints.h"
#include "gputrain/runs/provenance.h"

namespace gputrain::launch {

namespace {

// Whether Python's `gputrain.Run` or C++'s `gputrain::Run` has written it.
bool is_of_run_class(const runs::Checkpoint& checkpoint) {
  if (std::filesystem::exists(checkpoint.path / "gputrain-run.json")) return true;
  const auto manifest = runs::read_manifest(checkpoint);
  return manifest && formats::object_field(*manifest, "state").contains("own_loop");
}

// "train" for pkg/train.py and for -m pkg.train.
std::string entry_name(const Invocation& call) {
  using Kind = Invocation::Kind;
  if (call.kind == Kind::python_text || call.kind == Kind::shell_text) return call.entry;
  return call.kind == Kind::python_module ? call.entry.substr(call.entry.rfind('.') + 1)
                                          : Path(call.entry).stem().string();
}

// Each option with its values, by name. Hydra's NAME=VALUE is an option too. Those of one name keep their order.
std::vector<Command> sorted_options(const Invocation& call) {
  std::vector<Command> options = {{""}};
  for (const std::string& word : core::concatenated(call.arguments, call.assignments)) {
    const auto equals = word.find('=');
    if (equals != std::string::npos) {
      options.push_back({word.substr(0, equals), word.substr(equals + 1)});
    } else if (word.starts_with('-') && !core::parse_number(word)) {
      options.push_back({word});
    } else {
      options.back().push_back(word);
    }
  }
  std::ranges::stable_sort(options, {}, [](const Command& option) { return option[0]; });
  return options;
}

// What stays the same of a path in a snapshot or of a copied config file, wherever that copy is.
std::optional<Path> name_in_copy(const Path& path, const std::string& option) {
  if (!path.is_absolute()) return std::nullopt;
  if (option == "--config" && path.parent_path().filename() == "config") return path.filename();
  for (Path folder = path; folder.has_relative_path(); folder = folder.parent_path()) {
    const std::string name = folder.filename();
    if (name == "snapshot" || name.starts_with("snapshot-")) return path.lexically_relative(folder);
  }
  return std::nullopt;
}

bool same_value(const std::string& option, const std::string& before, const std::string& now, const Path& run) {
  if (before == now) return true;
  const auto ends_in = [](const std::string& word, const std::optional<Path>& name) {
    return name && (*name == "." || core::absolute_path(word).string().ends_with("/" + name->string()));
  };
  if (before.empty() || now.empty()) return false;
  const Path in_run = core::absolute_path(now).lexically_relative(run);
  return ends_in(before, name_in_copy(now, option)) || ends_in(now, name_in_copy(before, option)) ||
         (core::stays_inside(in_run) && ends_in(before, in_run));
}

std::string both_commands(const runs::RunDirectory& run, const CommandChange& change) {
  return fmt::format("{} was started with other arguments\n  before: {}\n  now:    {}", run.path().string(),
                     core::shell_join(change.before), core::shell_join(change.now));
}

}  // namespace

bool same_arguments(const Command& before, const Command& now, const Path& run) {
  const Invocation first = parse_invocation(before);
  const Invocation second = parse_invocation(now);
  const auto same_option = [&](const Command& one, const Command& other) {
    return one[0] == other[0] && std::ranges::equal(one, other, [&](const std::string& was, const std::string& is) {
             return same_value(one[0], was, is, run);
           });
  };
  return entry_name(first) == entry_name(second) &&
         std::ranges::equal(sorted_options(first), sorted_options(second), same_option);
}

std::optional<CommandChange> check_command(const runs::RunDirectory& run, const Command& program,
                                           const RunRequest& request, const Environment& environment) {
  const auto saved = runs::list_checkpoints(run);
  const bool is_marked = !saved.empty() && is_of_run_class(saved.back());
  if (request.traits.uses_trainer && !is_marked) return std::nullopt;
  if (saved.empty() && (!request.resumes_by_itself || runs::read_attempts(run).empty())) return std::nullopt;
  const Json description = run.description();
  // Through JSON, as the recorded one has been, which replaces what is not UTF-8.
  CommandChange change{formats::field(description, "command", Command{}),
                       Json::parse(formats::to_text(runs::command_without_secrets(program, environment)))};
  const bool wraps_trainer = !is_marked && formats::object_field(description, "versions").contains("libtorch");
  if (wraps_trainer || change.before.empty() || same_arguments(change.before, change.now, run.path()))
    return std::nullopt;
  if (is_marked && !request.accept_changes) {
    throw InputError(both_commands(run, change),
                     fmt::format("use the earlier arguments, or another --run-dir, or go on from step {} with "
                                 "--accept-changes before the two dashes",
                                 saved.back().step));
  }
  return change;
}

void warn_of_change(const runs::RunDirectory& run, const CommandChange& change) {
  core::log_warning(both_commands(run, change),
                    "it goes on from what the earlier command saved; for a new run, choose another --run-dir");
}

void record_change(const runs::RunDirectory& run, const CommandChange& change) {
  Json earlier = formats::field(run.description(), "earlier_commands", Json::array());
  earlier.push_back({{"command", change.before}, {"until_step", runs::newest_step(run)}});
  run.describe({{"earlier_commands", earlier}, {"command", change.now}});
}

}  // namespace gputrain::launch
