#include <thread>

#include "command.h"
#include "gputrain/core/error.h"
#include "gputrain/core/log.h"
#include "gputrain/core/process.h"
#include "gputrain/insight/status/run_lookup.h"
#include "gputrain/launch/sweep/folder.h"
#include "gputrain/slurm/client.h"
#include "gputrain/slurm/job.h"

namespace gputrain::app {

namespace {

void stop(const runs::RunDirectory& run, bool wait, const Environment& environment) {
  const runs::Status status = run.status();
  if (!status.exists || has_ended(status.state)) return core::log_notice(run.path().string() + " is not running");
  // First, so that a job that is starting or being requeued at this moment finds it.
  run.request_stop("`gputrain stop`", true);
  const slurm::Client client(environment, status.cluster());
  const std::string& id = status.job_id;
  const auto job = id.empty() ? slurm::Answer<slurm::Job>{slurm::Answer<slurm::Job>::Kind::no} : client.job(id);
  if (job.value.batch && status.state == runs::State::queued && job.value.state != "RUNNING") {
    if (const auto answer = client.cancel(id); !answer.is_yes())
      throw Error(fmt::format("cannot cancel job {}: {}", id, answer.message), "it will stop as soon as it starts");
    run.set_state(runs::State::stopped, "stopped by `gputrain stop` while it was queued");
    return core::log_notice(fmt::format("{} was queued; job {} is cancelled", run.path().string(), id));
  }
  // Some shared file systems keep locks within one machine.
  const bool elsewhere = status.host != core::host_name() && core::wall_time() - status.updated < 120;
  if (!run.is_live() && job.is_unknown())
    return core::log_notice(
        fmt::format("Slurm does not answer; {} will stop as soon as job {} runs", run.path().string(), id));
  if (!run.is_live() && !elsewhere && !job.value.is_active())
    return core::log_notice(run.path().string() + " is not running");
  const char* outcome =
      status.resumable
          ? " will save and stop"
          : " will get SIGTERM, and may end without a save, because its program has not used gputrain's checkpoints";
  const bool is_waiting = status.state == runs::State::queued && id.empty();
  core::log_notice(run.path().string() + (is_waiting ? " will stop waiting" : outcome));
  while (wait && run.is_live()) std::this_thread::sleep_for(std::chrono::milliseconds(100));
}

void stop_sweep(const Path& folder, bool wait, const Environment& environment) {
  // First, so that it starts no other run in place of those that stop.
  try {
    sweep::request_stop(folder);
  } catch (const Error& error) {
    core::log_warning(error.what(), "its runs are stopped all the same, but the sweep may start others");
  }
  if (sweep::is_running(folder)) core::log_notice(fmt::format("the sweep in {} starts no more runs", folder.string()));
  std::vector<runs::RunDirectory> started;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (const runs::RunDirectory run(entry.path()); run.status().exists) started.push_back(run);
  }
  for (const runs::RunDirectory& run : started) stop(run, false, environment);
  while (wait && (sweep::is_running(folder) || std::ranges::any_of(started, &runs::RunDirectory::is_live)))
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
}

}  // namespace

Subcommand stop_command() {
  return {{.command = "gputrain stop",
           .synopsis = "[--wait] RUN...",
           .summary = "Make a run save and stop, and not come back.\nRUN is its directory, that directory's name, its "
                      "job id, or a folder of runs. The same command as before resumes it.",
           .options = {{"wait", "", "return only when it has stopped"}},
           .examples = {"gputrain stop runs/resnet", "gputrain stop --wait 4711"},
           .rest = cli::Usage::Rest::words},
          [](cli::Arguments& arguments, const Environment& environment) {
            if (arguments.rest().empty())
              throw InputError("no run was named", "write: gputrain stop RUN; `gputrain status` lists your runs");
            for (const std::string& name : arguments.rest()) {
              if (sweep::is_sweep_folder(name)) stop_sweep(name, arguments.flag("wait"), environment);
            }
            Command others = arguments.rest();
            std::erase_if(others, [](const std::string& name) { return sweep::is_sweep_folder(name); });
            for (const runs::RunDirectory& run : insight::find_runs(others, environment))
              stop(run, arguments.flag("wait"), environment);
            return 0;
          }};
}

}  // namespace gputrain::app
