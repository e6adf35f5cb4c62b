#pragma once

#include <optional>
#include <string>
#include <vector>

#include "gputrain/runs/launch_record.h"

namespace gputrain::launch {

/// How a run was last started, as far as its files say.
struct EarlierStart : runs::LaunchRecord {
  /// Secrets stand in it as ${NAME}.
  Command program;
  Path directory;
  /// Its index, if it is an element of an array that `submit --array` made.
  std::optional<std::string> element;
  /// `gputrain run` was called inside a job of the user's own, whose options gputrain never saw.
  bool was_in_own_job = false;
  /// Whether the numbers of GPUs and ranks are known.
  bool has_resources = true;
  /// The options are worked out from the attempts, so those that leave no trace there are missing.
  bool is_partial = false;
  /// Its job.sbatch has lines from a template that it does not name.
  bool has_unknown_template = false;
};

/// Reads `launch` in run.json. For a run without it, reads job.sbatch, or else the attempts and the status.
EarlierStart read_earlier_start(const runs::RunDirectory& run);

/// The snapshot that the run uses, where it is today. Empty if it has none.
Path snapshot_of(const runs::RunDirectory& run, const EarlierStart& start);

}  // namespace gputrain::launch
