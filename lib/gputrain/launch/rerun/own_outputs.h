#pragma once

#include <set>
#include <string>

#include "gputrain/core/process.h"

namespace gputrain::launch {

/// Whether a setting says where results go, as --output_dir, --run-dir, --ckpt-path, --logdir and hydra.run.dir do.
bool names_output(const std::string& name);

/// `path` from `folder`, if it is that folder or lies in it, by its name or through links.
std::optional<Path> path_within(const Path& path, const Path& folder);

/// `words` with each path in the folder `from` replaced by the same one in `to`. A path is a whole word, or follows
/// "=". Only absolute paths count.
Command with_moved_folder(Command words, const Path& from, const Path& to);

/// `program` for the run in `to`, in which the arguments that name the run in `from` name `to`. The copies of code and
/// settings in `from` are only read, and stay. So do the settings in `chosen`, which the user has just given. Throws if
/// an argument may name `from` but cannot be changed safely.
Command with_other_run(Command program, const Path& from, const Path& to, const std::set<std::string>& chosen);

/// Throws if an argument outside `chosen` names a folder for results that is there already and is not in `run`.
void check_outputs_are_new(const Command& program, const Path& run, const std::set<std::string>& chosen);

}  // namespace gputrain::launch
