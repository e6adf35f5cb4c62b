#pragma once

#include <map>

#include "gputrain/cluster/gpu_queue.h"
#include "gputrain/launch/controller/stop_monitor.h"

namespace gputrain::launch {

/// Looks after the GPUs of one attempt on a shared server. It tells the other users how long they will be held, notices
/// when they are idle, and stops a preemptible run when they are wanted.
class GpuHolding {
 public:
  /// `place` is null where there is no queue, and `run` in a launcher that has not got rank 0.
  GpuHolding(cluster::QueuePlace* place, const RunRequest& request, const runs::RunDirectory* run)
      : place_(place), request_(request), run_(run) {}

  /// Call it a few times a second.
  void tick(StopMonitor& stops);

 private:
  void find_idle_cards();
  void offer_cards(const runs::Status& status, StopMonitor& stops);
  void stop_offering(const std::string& why);

  cluster::QueuePlace* place_;
  const RunRequest& request_;
  const runs::RunDirectory* run_;
  core::Stopwatch age_;
  core::Stopwatch since_tick_;
  core::Stopwatch since_sample_;
  core::Stopwatch since_asked_;
  /// By UUID: the age at which each card was last seen working.
  std::map<std::string, Seconds> last_busy_;
};

}  // namespace gputrain::launch
