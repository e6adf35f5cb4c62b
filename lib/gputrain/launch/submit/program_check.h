#pragma once

#include <vector>

#include "gputrain/launch/request.h"
#include "gputrain/launch/submit/job_request.h"

namespace gputrain::launch {

/// `environment` with the PATH that a job's script sets.
Environment as_in_job(Environment environment);

/// Throws on what would fail in the job, so that a mistake need not wait in the queue to be found. `commands` are those
/// of its runs.
void check_program(const std::vector<Command>& commands, const RunRequest& request, const JobRequest& job,
                   const Environment& environment);

/// Runs the commands with --check, and shows what they say. `ranks` is for gputrain-finetune's estimate of its memory.
void check_trainer_options(const std::vector<Command>& commands, int ranks, Environment environment);

}  // namespace gputrain::launch
