#pragma once

#include <functional>
#include <list>

#include "gputrain/core/signal_queue.h"
#include "gputrain/launch/sweep/folder.h"
#include "gputrain/launch/sweep/halving.h"

namespace gputrain::sweep {

/// Runs a sweep on this machine. Each run is a `gputrain run --wait` of its own, so it queues for GPUs as all others do.
class LocalSweep {
 public:
  struct Options {
    Path folder;
    /// For each `gputrain run`.
    Command run_options;
    std::int64_t parallel = 1;
    /// The program does not look for a request to stop, so its launcher must send it a signal.
    bool pauses_by_signal = false;
  };

  LocalSweep(Options options, const std::vector<Run>& runs, Environment environment);

  /// These give the exit code of the sweep.
  int run_all();
  int run_halving(const Halving& halving, const runs::MetricGoal& goal);

 private:
  struct Active {
    Active(std::size_t run, const Command& command, const Environment& environment, const core::SpawnOptions& spawn)
        : index(run), process(command, environment, spawn) {}

    std::size_t index;
    core::Process process;
    bool is_pausing = false;
    /// When to read its metrics again.
    double next_look = 0;
  };

  void run_round(std::list<std::size_t> waiting);
  void start_some(std::list<std::size_t>& waiting);
  void pass_on_stops();
  void pause_at_rung(Active& active) const;
  void record_end(const Active& active, int code);
  void record_dropped(const Round& round);
  int exit_code() const;

  Options options_;
  const std::vector<Run>& runs_;
  Environment environment_;
  core::SignalQueue signals_;
  std::string stop_request_;
  std::list<Active> active_;
  /// The exit codes of the runs that have ended, other than to pause.
  std::map<std::size_t, int> codes_;
  std::map<std::size_t, std::int64_t> dropped_;
  runs::MetricGoal goal_;
  std::int64_t rung_ = 0;
  bool is_stopping_ = false;
  bool has_said_waiting_ = false;
};

}  // namespace gputrain::sweep
