#pragma once

#include <string>
#include <vector>

#include "gputrain/core/environment.h"
#include "gputrain/runs/run_directory.h"

namespace gputrain::insight {

/// The files and folders that hold what a run has achieved: the weights and the newest checkpoint of each fit that has
/// ended, and what the program itself has put into the run directory. A run that has not got that far has none.
std::vector<Path> results_of(const runs::RunDirectory& run);

/// Compares `results` with the run's mirror, byte for byte. Returns why the mirror does not count, or nothing.
std::optional<std::string> why_not_mirrored(const runs::RunDirectory& run, const std::vector<Path>& results,
                                            const Environment& environment);

}  // namespace gputrain::insight
