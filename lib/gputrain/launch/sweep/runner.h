#pragma once

#include <map>
#include <set>

#include "gputrain/core/signal_queue.h"
#include "gputrain/launch/sweep/folder.h"
#include "gputrain/launch/sweep/halving.h"
#include "gputrain/runs/run_directory.h"

namespace gputrain::sweep {

/// Takes the runs of a sweep through its rounds. A derived class starts them. A run is known by its place in `runs`.
class Runner {
 public:
  Runner(Path folder, const std::vector<Run>& runs);
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;
  virtual ~Runner() = default;

  /// These give the exit code of the sweep.
  int run_all();
  int run_halving(const Halving& halving, const runs::MetricGoal& goal);

 protected:
  /// Returns when each of `members` has ended or paused, or when the sweep has stopped.
  virtual void run_round(const std::vector<std::size_t>& members) = 0;
  /// `signal` is 0 if no signal is the cause.
  virtual void stop_runs(int signal) = 0;

  const std::vector<Run>& all() const { return runs_; }
  runs::RunDirectory directory(std::size_t index) const { return runs::RunDirectory(runs_[index].record.directory); }
  /// Waits for a signal, at most this long. Returns whether the sweep is stopping.
  bool wait_for_stop(Seconds limit);
  /// With `by_launcher`, the run's launcher stops it, and not the program alone.
  void pause(std::size_t index, bool by_launcher);
  void pause_at_rung(std::size_t index, bool by_launcher);
  void record_end(std::size_t index, int code, const std::string& reason);

 private:
  std::vector<double> scores(std::size_t index) const;
  void record_dropped(const Round& round);
  int exit_code() const;

  Path folder_;
  const std::vector<Run>& runs_;
  core::SignalQueue signals_;
  std::string stop_request_;
  bool is_stopping_ = false;
  /// Of the runs that have ended, other than to pause.
  std::map<std::size_t, int> codes_;

  runs::MetricGoal goal_;
  std::int64_t rung_ = 0;
  std::set<std::size_t> pausing_;
  /// When to read a run's metrics again.
  std::map<std::size_t, double> next_look_;
};

}  // namespace gputrain::sweep
