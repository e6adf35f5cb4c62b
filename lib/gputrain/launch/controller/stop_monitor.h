#pragma once

#include <optional>

#include "gputrain/core/signal_queue.h"
#include "gputrain/launch/controller/rank_processes.h"
#include "gputrain/launch/controller/requeue_policy.h"
#include "gputrain/runs/run_directory.h"

namespace gputrain::launch {

/// Everything that can end a run early: signals, `gputrain stop`, the deadline and the job's end.
class StopMonitor {
 public:
  /// `run` is null in a launcher that has not got rank 0. Make it before any thread.
  StopMonitor(const RunRequest& request, const runs::RunDirectory* run, const Environment& environment,
              std::optional<double> job_end);

  int fd() const { return signals_.fd(); }

  /// Looks for a reason to stop, and tells the ranks, if there are any yet.
  void check(RankProcesses* ranks);

  /// Stops a preemptible run for another user's sake. Returns false if it is being stopped anyway.
  bool give_way(const std::string& reason);
  /// Withdraws that stop once the ranks have ended.
  void carry_on();

  /// The next stop signal that has arrived, or 0. For the time after the run has ended.
  int next_stop_signal();

  StopCause cause() const { return cause_; }
  int signal() const { return signal_; }
  int interrupts() const { return interrupts_; }

 private:
  void take_signal(int signal, RankProcesses* ranks);
  Seconds margin(runs::Status status);
  void check_clocks();
  void enforce_deadline(RankProcesses& ranks);
  void begin(StopCause cause, const std::string& reason);

  const RunRequest& request_;
  const runs::RunDirectory* run_;
  const Environment& environment_;
  std::optional<double> job_end_;
  double began_ = core::wall_time();
  core::SignalQueue signals_;
  StopCause cause_ = StopCause::none;
  int signal_ = 0;
  int interrupts_ = 0;
  bool resumable_ = false;
  bool signalled_ = false;
  std::optional<core::Stopwatch> since_check_;
  core::Stopwatch since_stop_;
  Seconds margin_{};
  bool killed_ = false;
  /// When this process last looked at the clocks; and the end and length of its last suspension.
  double looked_ = 0;
  double woke_ = 0;
  Seconds suspended_{};
};

}  // namespace gputrain::launch
