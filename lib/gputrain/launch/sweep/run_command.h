#pragma once

#include "gputrain/launch/sweep/program_interface.h"
#include "gputrain/launch/sweep/settings.h"

// Makes the command of one run.
namespace gputrain::sweep {

/// Puts each value where `program` has {name}, or else where the program takes that setting. Throws if a value could
/// not arrive there as it is.
Command with_settings(const Command& program, const Settings& settings, const ProgramInterface& interface);

/// Fills in {run_dir}.
Command with_directory(const Command& program, const Path& directory);

/// Throws if `program` has a place for a setting that only some of `runs` have. Warns of what looks like a place for
/// one, and is not.
void check_places(const Command& program, const std::vector<Settings>& runs, const ProgramInterface& interface);

}  // namespace gputrain::sweep
