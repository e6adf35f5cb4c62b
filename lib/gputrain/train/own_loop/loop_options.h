#pragma once

#include <set>

#include "gputrain/train/run.h"
#include "gputrain/train/trainer.h"

namespace gputrain::train {

/// What a CommandLine has read, while its program runs. The options that its help shows must hold for a Run too.
std::optional<TrainerOptions>& command_line_options();

/// The absolute paths where this process has made a Run. Only rank 0 knows them.
std::set<std::filesystem::path>& directories_of_runs();

/// The options in the form that the logger reads. Those that the program has left at their defaults are the
/// CommandLine's. Throws an InputError for one that is out of range.
TrainerOptions loop_options(const RunOptions& options);

}  // namespace gputrain::train
