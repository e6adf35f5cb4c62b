#pragma once

#include <functional>
#include <optional>

#include "gputrain/cluster/gpu_queue.h"
#include "gputrain/launch/controller/layout.h"
#include "gputrain/launch/controller/stop_monitor.h"
#include "gputrain/runs/run_directory.h"

namespace gputrain::launch {

/// Holds what a run's ranks need, which is GPUs or an allocation and a port, and lays out each attempt.
class Allocation {
 public:
  /// Throws at once if the ranks cannot be started here. GPUs are claimed now, unless the request is to wait for them.
  Allocation(const RunRequest& request, cluster::Placement place, const Environment& environment);

  /// Returns false if a stop came first.
  bool wait_for_gpus(StopMonitor& stops, const runs::RunDirectory* run);

  /// Lets other runs have the GPUs.
  void release_gpus();
  /// The same, and joins the queue again.
  void give_back_gpus();

  /// Gives the name under which other users see the run.
  void show_as(const runs::RunDirectory& run);
  /// Null where Slurm or mpirun has chosen the GPUs.
  cluster::QueuePlace* queue_place() { return queue_place_ ? &*queue_place_ : nullptr; }

  Layout layout(const runs::RunDirectory& run, int restarts);

  /// The Slurm job that we are in, as it was at the start.
  const std::optional<slurm::Job>& job() const { return job_; }
  /// Whether that job exists to run this script, and so may be requeued for it.
  bool owns_batch_job() const;

 private:
  void join_queue();
  void use_granted_gpus(bool is_task);
  Layout lay_out(Environment variables, int restarts);

  const RunRequest& request_;
  cluster::Placement place_;
  const Environment& environment_;
  std::optional<slurm::Job> job_;
  std::string plugin_;
  std::optional<cluster::QueuePlace> queue_place_;
  std::optional<cluster::GpuChoice> gpus_;
  core::Descriptor port_;
};

/// Runs one attempt to its end, calling `tick` a few times a second.
Outcome run_ranks(const Layout& layout, const RunRequest& request, Console& console, StopMonitor& stops,
                  const std::function<void()>& tick);

}  // namespace gputrain::launch
