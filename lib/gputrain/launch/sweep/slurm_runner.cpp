#include "gputrain/launch/sweep/slurm_runner.h"

#include "gputrain/core/log.h"
#include "gputrain/slurm/client.h"
#include "gputrain/slurm/job.h"

namespace gputrain::sweep {

std::set<std::size_t> SlurmRunner::runs_with_jobs() const {
  std::map<std::pair<std::string, std::string>, slurm::Answer<slurm::Client::Jobs>> arrays;  // by cluster and id
  std::set<std::size_t> found;
  for (std::size_t i = 0; i < all().size(); ++i) {
    const runs::Status status = directory(i).status();
    if (directory(i).is_live()) found.insert(i);
    if (status.job_id.empty() || has_ended(status.state)) continue;
    const std::pair array(status.cluster(), status.job_id.substr(0, status.job_id.find('_')));
    if (!arrays.contains(array))
      arrays[array] = slurm::Client(environment_, array.first).queue("--jobs=" + array.second);
    const slurm::Job& job = arrays[array].value[status.job_id];
    // A chained job has a new id by the time that its old one is gone.
    const bool has_moved = directory(i).status().job_id != status.job_id;
    if (arrays[array].is_unknown() || job.is_active() || job.state == "COMPLETING" || has_moved) found.insert(i);
  }
  return found;
}

void SlurmRunner::stop_runs(int signal) {
  if (signal != 0)
    return core::log_notice("the jobs go on, but nothing pauses them until you give the same command again");
  for (const std::size_t index : runs_with_jobs()) directory(index).request_stop("`gputrain stop`", true);
}

void SlurmRunner::run_round(const std::vector<std::size_t>& members) {
  // Slurm is asked rarely, and only for the sake of jobs that died without a word.
  constexpr Seconds kBetweenQueries(60);
  std::set<std::size_t> watched(members.begin(), members.end());
  std::set<std::size_t> with_jobs = runs_with_jobs();
  for (const std::size_t index : with_jobs) {
    if (watched.contains(index) || all()[index].is_done()) continue;
    pause(index, true);
    if (directory(index).is_live()) watched.insert(index);  // one that is queued pauses when it starts
  }
  std::vector<std::size_t> unqueued = members;
  std::erase_if(unqueued, [&](std::size_t index) { return with_jobs.contains(index) || all()[index].is_done(); });
  if (wait_for_stop(Seconds(0))) return;
  if (!unqueued.empty()) submit_(unqueued);
  with_jobs = watched;
  for (core::Stopwatch since_query; !watched.empty() && !wait_for_stop(Seconds(1));) {
    if (since_query.elapsed() > kBetweenQueries) {
      with_jobs = runs_with_jobs();
      since_query.lap();
    }
    std::erase_if(watched, [&](std::size_t index) {
      const runs::Status status = directory(index).status();
      if (!has_ended(status.state) && !with_jobs.contains(index)) {
        record_end(index, kExitFailed, "its job has left the queue, and `gputrain status` says why");
        return true;
      }
      if (!has_ended(status.state)) pause_at_rung(index, true);
      if (!has_ended(status.state) || directory(index).is_live()) return false;
      const bool has_stopped = status.state == runs::State::stopped;
      record_end(index,
                 status.state == runs::State::finished ? kExitFinished
                 : has_stopped                         ? kExitStopped
                                                       : kExitFailed,
                 status.reason);
      return true;
    });
  }
}

}  // namespace gputrain::sweep
