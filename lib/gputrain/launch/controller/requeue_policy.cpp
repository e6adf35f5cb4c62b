#include "gputrain/launch/controller/requeue_policy.h"

#include "gputrain/core/stop_signals.h"
#include "gputrain/core/text.h"

namespace gputrain::launch {

using runs::State;

namespace {

using Next = Decision::Next;

// What Slurm did to the job, if that calls for going on later.
std::string slurm_interruption(const AttemptEnd& ending, int signal) {
  if (!ending.job) return ending.cause == StopCause::time_limit ? "the job's time limit" : "";
  const slurm::Job& job = *ending.job;
  if (job.reason == "TimeLimit" || job.state == "TIMEOUT") return "the job's time limit";
  if (job.state != "RUNNING") return "";
  if (job.preempted) return "preemption";
  if (ending.cause == StopCause::time_limit) return "the job's time limit";
  return signal == SIGUSR1 ? "Slurm's warning of the time limit (SIGUSR1)" : "";
}

Decision try_again(const AttemptEnd& ending, const std::string& reason, int max_attempts) {
  if (ending.attempts_without_progress < max_attempts) return {State::queued, reason, Next::requeue};
  return {State::failed, reason + "; " + attempts_used_up(ending.attempts_without_progress, ending.hides_progress)};
}

}  // namespace

std::string attempts_used_up(int attempts, bool hides_progress) {
  const std::string counted = core::counted(attempts, "attempt");
  return hides_progress ? "it has had the " + counted + " of --max-attempts; submit the same command to go on"
                        : counted + " in a row saved no progress";
}

Seconds default_warning_time(Seconds span) {
  // As much as `submit` asks of Slurm, but most of a short job is left for training.
  constexpr Seconds kLongest(120);
  constexpr double kShare = 1.0 / 8;
  return std::min(kLongest, span * kShare);
}

Decision decide_next_step(const AttemptEnd& ending, int max_attempts, int max_restarts) {
  const Outcome& outcome = ending.outcome;
  if (outcome.code == kExitFinished) return {State::finished, ""};
  const bool saved = outcome.code == kExitStopped;
  const auto stopped = [&](const std::string& by) {
    return Decision{State::stopped, "stopped by " + by + (saved ? "" : ", without a last save")};
  };
  if (ending.cause == StopCause::user) return stopped("`gputrain stop`");
  if (ending.cause == StopCause::deadline) return stopped("the deadline");
  if (outcome.code == kExitBadInput || ending.permanent || outcome.out_of_gpu_memory)
    return {State::failed, outcome.cause};

  // It has done nothing wrong, so this counts against no limit.
  if (ending.cause == StopCause::others_turn && ending.signal == 0 && outcome.signal != SIGINT)
    return {State::queued, std::string("gave its GPUs back") + (saved ? "" : ", without a last save"),
            Next::queue_again};

  if (ending.job && ending.job->restarts > ending.job_restarts)
    return {State::queued, "requeued by Slurm, after preemption or a node failure"};
  const int signal = ending.signal != 0                               ? ending.signal
                     : outcome.code == core::kKilledBySignal + SIGINT ? SIGINT
                                                                      : outcome.signal;
  if (const std::string by = slurm_interruption(ending, signal); !by.empty()) {
    // A time limit that ends a program's start-up would do so again.
    const bool may_go_on = ending.resumable || (ending.may_be_starting && by == "preemption");
    if (ending.job && may_go_on) return try_again(ending, "interrupted by " + by, max_attempts);
    if (saved || ending.resumable) return stopped(by);
    return {State::failed, fmt::format("killed by {}, and the program cannot resume; {}", by, kHowToResume)};
  }
  if (ending.job && ending.job->state != "RUNNING") {
    return ending.job->state == "NODE_FAIL" ? Decision{State::failed, "a node failed"} : stopped("scancel");
  }
  if (signal != 0) return stopped(core::stop_signal_name(signal));
  if (saved) return stopped("the program itself");

  if (ending.job && ending.resumable && ending.has_checkpoint) return try_again(ending, outcome.cause, max_attempts);
  if (!ending.job && ending.restarts_done < max_restarts) return {State::running, outcome.cause, Next::restart};
  return {State::failed, outcome.cause};
}

}  // namespace gputrain::launch
