#include "gputrain/launch/controller/allocation.h"

#include "gputrain/cluster/rendezvous.h"
#include "gputrain/cluster/visible_gpus.h"
#include "gputrain/core/log.h"
#include "gputrain/core/random.h"
#include "gputrain/core/socket.h"
#include "gputrain/core/text.h"
#include "gputrain/runs/wandb.h"
#include "gputrain/slurm/client.h"
#include "gputrain/slurm/variables.h"

namespace gputrain::launch {

using cluster::Context;

namespace {

void check_preemptible(const RunRequest& request, bool is_placed_by_others) {
  if (is_placed_by_others || request.nodes > 1) {
    throw InputError("--preemptible is for a run on one shared server, outside Slurm and mpirun",
                     "leave it out; on a cluster, submit to a partition that Slurm preempts");
  }
  if (!request.traits.resumable && !request.traits.may_resume) {
    throw InputError("--preemptible needs a program that can save and resume, and this one would start over",
                     std::string(kHowToResume));
  }
}

}  // namespace

Allocation::Allocation(const RunRequest& request, cluster::Placement place, const Environment& environment)
    : request_(request), place_(std::move(place)), environment_(environment) {
  const bool in_job = environment.has("SLURM_JOB_ID");
  const bool is_task = place_.is_rank() && place_.world_size > 1;
  if (request.preemptible) check_preemptible(request, in_job || is_task);
  if (in_job && !request.gpus.devices.empty())
    throw InputError("--devices does not apply in a Slurm job, where Slurm chooses the GPUs",
                     "use --gpus N, or leave it out");
  const slurm::Client client(environment);
  const std::string id = slurm::own_job_id(environment);
  // Nobody is there to start a batch job again.
  constexpr double kBatchPatienceSeconds = 3600;
  if (place_.context == Context::batch) {
    job_ = client.retrying_until(core::wall_time() + kBatchPatienceSeconds).job(id).known();
  } else if (in_job && place_.rank == 0) {
    if (const auto answer = client.job(id); answer.is_yes()) job_ = answer.value;
  }
  if (spreads_over_allocation(request, place_, environment)) {
    if (!job_ || !job_->is_active()) {
      throw InputError(fmt::format("SLURM_JOB_ID is {}, but Slurm {}", id,
                                   job_ ? "says that this job is over" : "does not describe that job"),
                       "start a new one with `gputrain shell`; `scontrol show job $SLURM_JOB_ID` must work here");
    }
    const bool has_gpus = request.gpus.count != 0 && std::ranges::any_of(job_->gpus, std::identity());
    plugin_ = mpi_plugin(request, static_cast<int>(place_.hosts.size()), has_gpus, environment);
    gpus_.emplace();
    return;
  }
  if (in_job || is_task) {
    use_granted_gpus(is_task);
  } else {
    join_queue();
  }
}

void Allocation::join_queue() {
  cluster::GpuRequest wanted = request_.gpus;
  const int ranks = request_.ranks_per_node.value_or(request_.ranks.value_or(1) / request_.nodes);
  const bool undecided = !wanted.count && wanted.devices.empty() && !environment_.has("CUDA_VISIBLE_DEVICES");
  if (undecided && ranks > 1 && !cluster::list_gpus().empty()) wanted.count = ranks;
  const cluster::Ticket terms{
      .preemptible = request_.preemptible, .limit = request_.max_gpus_per_user, .ends = request_.deadline.value_or(0)};
  queue_place_.emplace(wanted, terms, environment_);
  try {
    gpus_ = request_.wait ? queue_place_->take() : queue_place_->take_now();
  } catch (const cluster::GpusBusy&) {
    if (!request_.wait) throw;
  }
}

// Whoever started us has chosen.
void Allocation::use_granted_gpus(bool is_task) {
  const cluster::GpuRequest& wanted = request_.gpus;
  auto entries = cluster::granted_gpus(environment_).value_or(std::vector<std::string>{});
  if (!is_task && wanted.count > std::ssize(entries)) {
    throw InputError(
        fmt::format("{} requested, but this job has {} here", core::counted(*wanted.count, "GPU"), entries.size()),
        "ask Slurm for more, or leave --gpus out");
  }
  if (wanted.count == 0 || (!is_task && wanted.count > 0)) entries.resize(*wanted.count);
  gpus_ = cluster::GpuChoice{.entries = entries};
}

bool Allocation::wait_for_gpus(StopMonitor& stops, const runs::RunDirectory* run) {
  for (std::string said; !gpus_;) {
    stops.check(nullptr);
    if (stops.cause() != StopCause::none) return false;
    if (run != nullptr) run->require_writer();
    try {
      gpus_ = queue_place_->take();
    } catch (const cluster::GpusBusy& busy) {
      const std::string place = fmt::format("place {} in the queue", queue_place_->place());
      if (said.empty()) core::log_notice(fmt::format("waiting at {}: {}", place, busy.what()));
      if (run != nullptr && said != place) run->set_state(runs::State::queued, "waiting for GPUs: " + place);
      said = place;
      core::wait_readable(stops.fd(), queue_place_->pause());
    }
  }
  return true;
}

void Allocation::release_gpus() {
  gpus_.reset();
  queue_place_.reset();
}

void Allocation::give_back_gpus() {
  gpus_.reset();
  queue_place_->ticket().preemptible = true;
  queue_place_->queue_again();
}

void Allocation::show_as(const runs::RunDirectory& run) {
  if (!queue_place_) return;
  const Path name = run.path().filename();
  std::error_code unreadable;
  const bool is_of_sweep = std::filesystem::exists(run.path() / "sweep.json", unreadable);
  queue_place_->ticket().name = is_of_sweep ? run.path().parent_path().filename() / name : name;
  queue_place_->post();
}

bool Allocation::owns_batch_job() const {
  return job_ && job_->batch && place_.context != Context::interactive && place_.context != Context::allocation &&
         !environment_.has("GPUTRAIN_TRIAL");
}

Layout Allocation::lay_out(Environment variables, int restarts) {
  if (place_.is_rank() && place_.world_size > 1) {
    // The tasks cannot share a secret, so each works out the same meeting point from the step.
    const cluster::Rendezvous point = cluster::find_rendezvous(
        place_, variables, std::bind_front(&slurm::Client::address_of, slurm::Client(variables)));
    variables.set("GPUTRAIN_JOB_TOKEN", point.token + std::to_string(restarts));
    variables.set_default("MASTER_ADDR", point.host);
    variables.set_default("MASTER_PORT", std::to_string(point.ports.front()));
  } else if (request_.nodes > 1) {
    variables.set("MASTER_ADDR", request_.master_address);
    variables.set("MASTER_PORT", std::to_string(request_.master_port.value_or(29500)));
    variables.set("GPUTRAIN_JOB_TOKEN", fmt::format("{}/{}/{}", variables.text("GPUTRAIN_JOB_TOKEN"),
                                                    variables.text("MASTER_PORT"), restarts));
  } else {
    port_ = core::reserve_port();
    variables.set("MASTER_ADDR", "127.0.0.1");
    variables.set("MASTER_PORT", std::to_string(request_.master_port.value_or(core::port_of(port_))));
    variables.set("GPUTRAIN_JOB_TOKEN", core::random_hex(16));
  }
  if (!plugin_.empty()) return slurm_layout(request_, place_, *job_, plugin_, Terminal::is_available(), variables);
  return local_layout(request_, place_, *gpus_, Terminal::is_available(), variables);
}

Layout Allocation::layout(const runs::RunDirectory& run, int restarts) {
  Environment variables = environment_;
  variables.erase("GPUTRAIN_SCRIPT");
  variables.set("GPUTRAIN_RUN_DIR", run.path());
  variables.set(runs::kWriterVariable, run.token());
  variables.set("GPUTRAIN_TIMEOUT", fmt::format("{:.3f}s", request_.timeout.count()));
  variables.set("GPUTRAIN_TERMINAL", std::to_string(Terminal::columns()));
  variables.erase("GPUTRAIN_ACCEPT_CHANGES");
  if (request_.accept_changes) variables.set("GPUTRAIN_ACCEPT_CHANGES", "1");
  if (request_.backend != "auto") variables.set("GPUTRAIN_BACKEND", request_.backend);
  runs::set_wandb_run(run, variables);
  if (!request_.traits.uses_library) runs::set_wandb_mode_of_script(place_.rank == 0, variables);
  return lay_out(variables, restarts);
}

Outcome run_ranks(const Layout& layout, const RunRequest& request, Console& console, StopMonitor& stops,
                  const std::function<void()>& tick) {
  RankProcesses ranks(layout, request, console);
  while (true) {
    if (const auto outcome = ranks.poll(stops.fd())) {
      stops.check(nullptr);
      return *outcome;
    }
    stops.check(&ranks);
    tick();
  }
}

}  // namespace gputrain::launch
