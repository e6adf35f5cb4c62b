#pragma once

#include <list>

#include "gputrain/launch/sweep/runner.h"

namespace gputrain::sweep {

/// Runs a sweep on this machine. Each run is a `gputrain run --wait` of its own, so it queues for GPUs as all others
/// do.
class LocalRunner : public Runner {
 public:
  struct Options {
    /// For each `gputrain run`.
    Command run_options;
    std::int64_t parallel = 1;
    /// The program does not look for a request to stop, so its launcher must send it a signal.
    bool pauses_by_signal = false;
  };

  LocalRunner(const Path& folder, const std::vector<Run>& runs, Options options, Environment environment)
      : Runner(folder, runs), options_(std::move(options)), environment_(std::move(environment)) {}

 private:
  struct Launcher {
    std::size_t index = 0;
    /// When its run's status was last written before it started.
    double last_update = 0;
    /// A file in memory. Only here does it tell of a refusal that comes before it opens its run's log.
    core::Descriptor errors;
    std::optional<core::Process> process;
  };

  void run_round(const std::vector<std::size_t>& members) override;
  void stop_runs(int signal) override;
  void start(std::size_t index);
  void start_some(std::list<std::size_t>& waiting);
  /// Returns whether it has ended.
  bool watch(Launcher& launcher);

  Options options_;
  Environment environment_;
  std::list<Launcher> launchers_;
  bool has_said_waiting_ = false;
};

}  // namespace gputrain::sweep
