#pragma once

#include <optional>
#include <string>

#include "gputrain/launch/controller/rank_processes.h"
#include "gputrain/runs/status.h"
#include "gputrain/slurm/job.h"

namespace gputrain::launch {

enum class StopCause { none, user, deadline, time_limit, signal, others_turn };

/// All that is known when an attempt has ended.
struct AttemptEnd {
  Outcome outcome;
  StopCause cause = StopCause::none;
  /// The signal that the controller itself got, or 0.
  int signal = 0;
  bool resumable = false;
  /// It has not asked for its checkpoint, but may not have come that far.
  bool may_be_starting = false;
  /// It keeps its own checkpoints, so its progress cannot be seen and every attempt counts.
  bool hides_progress = false;
  bool has_checkpoint = false;
  /// Another attempt would fail the same way.
  bool permanent = false;
  int attempts_without_progress = 0;
  int restarts_done = 0;
  /// As Slurm describes it now, for a batch job.
  std::optional<slurm::Job> job;
  /// How often it had been requeued when this attempt began.
  int job_restarts = 0;
};

struct Decision {
  enum class Next { nothing, restart, requeue, queue_again };

  runs::State state;
  std::string reason;
  Next next = Next::nothing;
};

Decision decide_next_step(const AttemptEnd& ending, int max_attempts, int max_restarts);

inline constexpr std::string_view kHowToResume =
    "docs/python.md shows how to add that, and --resumable is for a program that has its own checkpoints";

/// The reason of a run that has used up its attempts.
std::string attempts_used_up(int attempts, bool hides_progress);

/// How long before the end of `span` a program is warned if nothing else says how long it needs to save.
Seconds default_warning_time(Seconds span);

}  // namespace gputrain::launch
