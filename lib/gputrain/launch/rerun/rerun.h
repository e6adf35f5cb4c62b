#pragma once

#include <string>
#include <vector>

#include "gputrain/cli/options.h"
#include "gputrain/runs/run_directory.h"

namespace gputrain::launch {

/// The options of `run` and `submit` that `rerun` takes, in place of those that the run had.
std::vector<cli::Option> rerun_overrides();

struct Rerun {
  /// The arguments of `gputrain`, from "run" or "submit" on.
  Command line;
  Path run_dir;
  bool is_new = false;
  /// What differs from the old run, a line each.
  std::vector<std::string> differences;
};

/// Works out the command that resumes `run`, or that starts a new one with `changes`. It moves this process to the
/// run's working directory, and writes nothing.
Rerun plan_rerun(const runs::RunDirectory& run, const cli::Arguments& arguments, const Command& changes,
                 const Environment& environment);

}  // namespace gputrain::launch
