#pragma once

#include "gputrain/core/environment.h"
#include "gputrain/core/process.h"
#include "gputrain/runs/run_directory.h"

namespace gputrain::launch {

/// Copies the program's --config file into the run directory. Returns the program that reads the copy.
Command keep_config(const Command& program, const runs::RunDirectory& run);

/// Copies the source files under the current folder into the folder `snapshot`.
void take_snapshot(const Path& snapshot);
/// Makes `snapshot` a copy of `earlier`, unless they are the same folder.
void copy_snapshot(const Path& earlier, const Path& snapshot);
/// Returns the program that runs those copies, and adds the program to them if it is the user's own. The working
/// directory stays, so data is found as before.
Command from_snapshot(const Command& program, const Path& snapshot);
/// A Python package looks beside its modules for files that are not copied, such as a vocabulary. This links to them,
/// so call it once all copies are made.
void link_package_data(const Path& snapshot);

/// Warns if the program starts Python in a way that keeps its imports from being led to a snapshot.
void warn_if_snapshot_is_bypassed(const Command& program, const Environment& environment);

}  // namespace gputrain::launch
