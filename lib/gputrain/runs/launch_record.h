#pragma once

#include <optional>
#include <string>
#include <vector>

#include "gputrain/core/environment.h"
#include "gputrain/core/process.h"
#include "gputrain/runs/run_directory.h"

namespace gputrain::runs {

/// How the launcher was called, as `launch` in run.json keeps it for `gputrain rerun`.
struct LaunchRecord {
  static constexpr int kFormatVersion = 1;

  /// "run" or "submit".
  std::string command;
  /// Each is one word, such as "--gpus=2" or "--wait".
  Command options;
  /// Where the run was at that time.
  std::string run_dir;
  /// Empty if it runs the live code.
  std::string snapshot;
  /// The variables whose values stand as ${NAME} in the options and in the program's arguments.
  std::vector<std::string> secrets;
};

/// The value of `launch` for a start of `program`, without secrets.
Json launch_json(LaunchRecord record, const Command& program, const Environment& environment);

/// Empty if an earlier release started the run, or no launcher did. Throws if a later release did.
std::optional<LaunchRecord> read_launch(const RunDirectory& run);

}  // namespace gputrain::runs
