#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "gputrain/runs/run_directory.h"

namespace gputrain::runs {

/// One start of the ranks, as attempts.json keeps it.
struct Attempt {
  double started = 0;
  double ended = 0;  ///< 0 if it is still going, or its launcher was killed.
  /// Started by a requeue or a restart, and not by the user.
  bool automatic = false;
  std::int64_t from_step = 0;  ///< The newest checkpoint when it started; see `saved_steps`.
  std::int64_t saved_step = 0;
  std::string job_id;
  int nodes = 1;
  int ranks = 1;
  int gpus = 0;
  int exit_code = 0;
  std::string reason;
  /// What was granted, and what the ranks used. 0 is unknown.
  double cpus = 0;
  double memory_bytes = 0;
  double limit_seconds = 0;
  double cpu_seconds = 0;
  double peak_bytes = 0;
};

std::vector<Attempt> read_attempts(const RunDirectory& run);
void write_attempts(const RunDirectory& run, const std::vector<Attempt>& attempts);

/// How many attempts in a row, since the user last started the run, have failed to save beyond `step`.
int attempts_without_progress(const std::vector<Attempt>& attempts, std::int64_t step);

}  // namespace gputrain::runs
