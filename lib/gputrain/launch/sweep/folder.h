#pragma once

#include <optional>
#include <string>

#include "gputrain/core/file_lock.h"
#include "gputrain/core/process.h"
#include "gputrain/launch/sweep/settings.h"
#include "gputrain/runs/metric_goal.h"

// What a sweep stores. Each run has its own record, so several commands may add runs to one folder.
namespace gputrain::sweep {

/// A directory name that depends on the settings alone, so that a sweep can grow and still find its runs.
std::string run_name(const Settings& settings, char equals_sign = '=');

/// A run's sweep.json.
struct Record {
  Path directory;
  Settings settings;
  /// Tells a finished run from one that was finished under another command, such as fewer epochs.
  std::string command_checksum;
  /// How many values of the metric successive halving had compared when it dropped the run; 0 if it has not.
  std::int64_t dropped_after = 0;
};

/// A record without a version has no settings. They are then read from the directory's name, if that leaves no doubt.
Record read_record(const Path& directory);
void write_record(const Record& record);
/// Those of all the runs in a sweep's folder.
std::vector<Record> read_records(const Path& folder);

/// One run of a sweep that is about to start.
struct Run {
  Record record;
  Command program;

  /// Whether it has finished with this very command.
  bool is_done() const;
  /// Makes its folder and record. One that has finished under another command keeps the checksum of that.
  void prepare() const;
};

bool is_sweep_run(const Path& directory);
bool is_sweep_folder(const Path& folder);

/// The --metric that the sweep was last started with.
std::optional<runs::MetricGoal> read_goal(const Path& folder);
void write_goal(const Path& folder, const runs::MetricGoal& goal);

/// Held while `gputrain sweep` starts these runs. Throws if another holds it.
core::FileLock lock_sweep(const Path& folder, const std::vector<Run>& runs);
bool is_running(const Path& folder);

/// Asks the commands that are running in the folder now to stop. They see that `last_stop_request` has changed.
void request_stop(const Path& folder);
std::string last_stop_request(const Path& folder);

}  // namespace gputrain::sweep
