#pragma once

#include <optional>
#include <vector>

#include "gputrain/launch/command_change.h"
#include "gputrain/launch/controller/allocation.h"
#include "gputrain/runs/attempts.h"
#include "gputrain/runs/mirror_worker.h"
#include "gputrain/runs/tensorboard.h"

namespace gputrain::launch {

/// The one launcher that owns a run: its attempts, its final status, its mirror and its requeue.
class Controller {
 public:
  Controller(const RunRequest& request, const runs::RunDirectory& run, Allocation& allocation,
             const Environment& environment);

  int run();

 private:
  struct Records {
    Json description;
    runs::Status status;
  };

  std::optional<Decision> reason_not_to_start() const;
  bool may_be_starting(double until) const;
  bool hides_progress() const;
  std::optional<CommandChange> find_change() const;
  void record_start(const std::optional<CommandChange>& change);
  void queue_again(const Decision& decision, StopMonitor& stops);
  void record_end(const Decision& decision) const;
  Decision attempt(StopMonitor& stops, int restarts);
  AttemptEnd describe_end(const Outcome& outcome, const StopMonitor& stops, int restarts);
  void tick(bool is_last);
  void save_attempts() const;
  int conclude(Decision decision, StopMonitor& stops);
  std::optional<std::string> flush_mirror(Seconds limit, StopMonitor& stops, bool read_back);

  const RunRequest& request_;
  const runs::RunDirectory& run_;
  Allocation& allocation_;
  const Environment& environment_;
  int job_restarts_;
  /// Slurm or an earlier job started us, not the user.
  bool automatic_;
  bool has_given_way_ = false;
  int code_ = kExitStopped;
  /// What a run that had finished said of itself. A start that is refused leaves it so.
  std::optional<Records> finished_;
  std::optional<slurm::Job> job_;
  std::vector<runs::Attempt> attempts_;

  std::optional<runs::MirrorWorker> mirror_;
  runs::TensorBoardExport charts_;
  core::Stopwatch since_tick_;
};

}  // namespace gputrain::launch
