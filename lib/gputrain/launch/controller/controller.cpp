#include "gputrain/launch/controller/controller.h"

#include <fmt/ranges.h>
#include <unistd.h>

#include "gputrain/core/build_info.h"
#include "gputrain/core/console_queue.h"
#include "gputrain/core/log.h"
#include "gputrain/core/system_error.h"
#include "gputrain/core/text.h"
#include "gputrain/launch/code_record.h"
#include "gputrain/launch/controller/detach.h"
#include "gputrain/launch/controller/gpu_holding.h"
#include "gputrain/launch/controller/hooks.h"
#include "gputrain/launch/controller/ownership.h"
#include "gputrain/launch/controller/requeue.h"
#include "gputrain/runs/checkpoints.h"
#include "gputrain/runs/fits.h"
#include "gputrain/runs/launch_record.h"
#include "gputrain/runs/provenance.h"
#include "gputrain/runs/registry.h"
#include "gputrain/slurm/client.h"
#include "gputrain/slurm/variables.h"

namespace gputrain::launch {

using runs::State;

Controller::Controller(const RunRequest& request, const runs::RunDirectory& run, Allocation& allocation,
                       const Environment& environment)
    : request_(request),
      run_(run),
      allocation_(allocation),
      environment_(environment),
      job_restarts_(slurm::restart_count(environment)),
      automatic_(allocation.owns_batch_job() && (job_restarts_ > 0 || environment.has("GPUTRAIN_CHAINED"))),
      job_(allocation.job()),
      charts_(run) {}

// Slurm requeues a job by itself, whatever we made of its last attempt.
std::optional<Decision> Controller::reason_not_to_start() const {
  const runs::Status status = run_.status();
  if (!automatic_ || attempts_.empty() || status.state == State::finished) return std::nullopt;
  // An attempt whose node was lost has no end, but it has kept the status fresh.
  if (!status.resumable && !may_be_starting(attempts_.back().ended > 0 ? attempts_.back().ended : status.updated)) {
    return Decision{
        State::failed,
        fmt::format("Slurm requeued the job, but the program cannot resume and would start over; {}", kHowToResume)};
  }
  const int fruitless = runs::attempts_without_progress(attempts_, runs::saved_steps(run_));
  if (fruitless < request_.max_attempts) return std::nullopt;
  return Decision{State::failed, attempts_used_up(fruitless, hides_progress())};
}

bool Controller::may_be_starting(double until) const {
  // Enough to import PyTorch from a busy file server and to index a data set, and little to lose by starting over.
  constexpr double kStartUpSeconds = 600;
  return request_.traits.may_resume && (attempts_.empty() || until - attempts_.back().started < kStartUpSeconds);
}

bool Controller::hides_progress() const { return request_.resumes_by_itself && runs::saved_steps(run_) == 0; }

// A job's own script may put a date or a port among the arguments, and its requeue is still the same run.
std::optional<CommandChange> Controller::find_change() const {
  return automatic_ ? std::nullopt : check_command(run_, request_.program, request_, environment_);
}

void Controller::record_start(const std::optional<CommandChange>& change) {
  if (change) {
    warn_of_change(run_, *change);
    record_change(run_, *change);
  }
  CodeReader code(environment_, environment_.has(kSnapshotVariable));
  const auto changed = code.changed_files(run_, request_.program);
  if (!changed.empty()) {
    core::log_warning(
        fmt::format("changed since this run was submitted or first started: {}", fmt::join(changed, ", ")),
        "`gputrain submit --snapshot` runs from a copy of the code");
  }
  Json facts = runs::provenance(request_.program, environment_);
  facts["launcher_version"] = core::version();
  if (!environment_.has("GPUTRAIN_SCRIPT"))  // `submit` has recorded its own
    facts["launch"] = runs::launch_json({"run", request_.options, run_.path()}, request_.program, environment_);
  if (!run_.description().contains("code")) facts["code"] = code.all_code(request_.program);
  run_.describe(facts);
  const Json commit = facts["git_commit"];
  core::log_notice(fmt::format("run directory {}{}", run_.path().string(),
                               commit.is_string() ? ", git commit " + commit.get<std::string>() : ""));
}

int Controller::run() {
  std::optional<CommandChange> change = find_change();  // a refusal leaves the run as it is
  run_.create();
  const core::FileLock lock = take_run(run_, environment_);
  core::copy_log_to(run_.logs() / "run.log");
  runs::remember_run(run_, environment_);
  const runs::Status status = run_.status();
  if (status.state == State::finished && status.resumable) finished_ = Records{run_.description(), status};
  const std::string job_id = slurm::own_job_id(environment_);
  // `gputrain stop` binds the job that it found, also after a requeue; a new start by the user lifts it.
  const bool stop_stands = allocation_.owns_batch_job() && (automatic_ || status.job_id == job_id);
  if (!stop_stands || !run_.user_requested_stop()) run_.clear_stop_request();

  std::optional<StopMonitor> stops;
  try {
    attempts_ = runs::read_attempts(run_);
    const auto refusal = reason_not_to_start();
    run_.update_status([&](runs::Status& now) {
      now.set_state(State::running, "starting");
      now.host = core::host_name();
      now.pid = ::getpid();
      now.resumable = request_.traits.resumable || (status.resumable && (automatic_ || runs::saved_steps(run_) > 0));
      now.mirror = {};
      now.job_id = job_id;
      now.job_restarts = job_id.empty() ? -1 : job_restarts_;
    });
    if (!request_.mirror.empty()) {
      mirror_.emplace(run_, request_.mirror, environment_, automatic_ && runs::saved_steps(run_) > 0);
      attempts_ = runs::read_attempts(run_);
      try {
        change = find_change();  // the mirror may have brought a command and checkpoints
      } catch (const InputError& error) {
        if (!status.exists || !has_ended(status.state)) throw;
        run_.update_status([&](runs::Status& now) { now = status; });
        core::log_error(error);
        return error.exit_code();
      }
    }
    record_start(change);
    if (request_.detach) detach(run_);
    stops.emplace(request_, &run_, environment_, job_ ? job_->end_time : std::nullopt);

    if (mirror_) mirror_->start();
    if (refusal) {
      code_ = kExitFailed;

      return conclude(*refusal, *stops);
    }
    for (int restarts = 0;;) {
      allocation_.wait_for_gpus(*stops, &run_);
      const Decision decision = attempt(*stops, restarts);
      if (decision.next == Decision::Next::queue_again) {
        queue_again(decision, *stops);
      } else if (decision.next == Decision::Next::restart) {
        core::log_notice(fmt::format("restart {} of {}", ++restarts, request_.max_restarts));
      } else {
        return conclude(decision, *stops);
      }
    }
  } catch (...) {
    const Error error = core::current_error();
    core::log_error(error);
    code_ = error.exit_code();
    if (!run_.is_writer()) return code_;  // the mirror, the requeue and the hooks are no longer ours either
    if (stops) return conclude({State::failed, error.what()}, *stops);
    record_end({State::failed, error.what()});
    return code_;
  }
}

void Controller::queue_again(const Decision& decision, StopMonitor& stops) {
  run_.set_state(decision.state, decision.reason);
  core::log_notice(decision.reason + "; the run goes on at its next turn");
  allocation_.give_back_gpus();
  stops.carry_on();
  has_given_way_ = true;
}

void Controller::record_end(const Decision& decision) const {
  const auto progress = [](const runs::Status& status) { return std::pair(status.step, status.total_steps); };
  const bool was_refused =
      finished_ && code_ == kExitBadInput && progress(run_.status()) == progress(finished_->status);
  run_.update_status([&](runs::Status& status) {
    status.set_state(decision.state, decision.reason);
    status.exit_code = code_;
    if (!was_refused) return;
    status.refuse_start(decision.reason);
    status.world_size = finished_->status.world_size;
  });
  if (!was_refused) return;
  try {
    Json before = finished_->description;
    before.emplace("earlier_commands", nullptr);
    run_.describe(before);
  } catch (const Error& error) {
    core::log_warning(error.what(), error.remedy());
  }
}

void Controller::save_attempts() const {
  try {
    runs::write_attempts(run_, attempts_);
  } catch (const Error& error) {
    core::log_warning(error.what(), error.remedy());
  }
}

Decision Controller::attempt(StopMonitor& stops, int restarts) {
  stops.check(nullptr);
  Outcome outcome{.code = kExitStopped};
  if (stops.cause() != StopCause::none && stops.cause() != StopCause::time_limit) {
    code_ = outcome.code;
    return decide_next_step(describe_end(outcome, stops, restarts), request_.max_attempts, 0);
  }
  const Layout layout = allocation_.layout(run_, restarts);
  attempts_.push_back({.started = core::wall_time(),
                       .automatic = automatic_ || restarts > 0 || has_given_way_,
                       .from_step = runs::saved_steps(run_),
                       .job_id = slurm::own_job_id(environment_),
                       .nodes = layout.nodes,
                       .ranks = layout.world_size,
                       .gpus = layout.gpus,
                       .cpus = static_cast<double>(job_ ? job_->cpus : layout.threads * layout.world_size),
                       .memory_bytes = job_ ? job_->memory_bytes : 0,
                       .limit_seconds = job_ ? job_->end_time.value_or(0) - job_->start_time.value_or(0) : 0});
  save_attempts();
  run_.update_status([&](runs::Status& status) {
    status.set_state(State::running);
    status.world_size = layout.world_size;
    status.attempt = static_cast<int>(attempts_.size());
    status.failure = {};
    status.saved_to_stop = false;
    status.exit_code = -1;
  });
  if (attempts_.size() > 1)
    core::log_notice(fmt::format("attempt {} starts at {}", attempts_.size(), core::format_date(core::wall_time())));

  Console console(run_.logs(), request_.label);
  GpuHolding holding(allocation_.queue_place(), request_, &run_);
  outcome = run_ranks(layout, request_, console, stops, [&] {
    holding.tick(stops);
    if (since_tick_.elapsed() > Seconds(10)) tick(false);
  });
  run_.require_writer();
  tick(true);
  // torchrun and accelerate turn a script's exit code into their own, and a program on the library may drop its code.
  if (const runs::Status last = run_.status(); last.saved_to_stop && (outcome.code != kExitFinished || last.trainer))
    outcome.code = kExitStopped;
  code_ = outcome.code;
  Decision decision =
      decide_next_step(describe_end(outcome, stops, restarts), request_.max_attempts, request_.max_restarts);
  runs::Attempt& record = attempts_.back();
  record.ended = core::wall_time();
  record.saved_step = runs::saved_steps(run_);
  record.exit_code = outcome.code;
  record.reason = decision.reason = runs::without_secrets(decision.reason, environment_);
  record.cpu_seconds = outcome.cpu_seconds;
  record.peak_bytes = outcome.peak_bytes;
  save_attempts();
  return decision;
}

void Controller::tick(bool is_last) {
  since_tick_.lap();
  run_.update_status([](runs::Status&) {});  // its date shows other machines that the run is alive
  try {
    // The Trainer exports its own charts.
    if (run_.status().trainer) return;
    if (is_last) return charts_.finish();
    charts_.catch_up(Seconds(0.3));
  } catch (const std::exception& error) {
    core::log_warning(std::string("cannot write the charts: ") + error.what());
  }
}

AttemptEnd Controller::describe_end(const Outcome& outcome, const StopMonitor& stops, int restarts) {
  const runs::Status status = run_.status();
  AttemptEnd ending{.outcome = outcome,
                    .cause = stops.cause(),
                    .signal = stops.signal(),
                    .resumable = status.resumable,
                    .may_be_starting = may_be_starting(core::wall_time()),
                    .hides_progress = hides_progress(),
                    .has_checkpoint = !runs::list_checkpoints(run_).empty() || runs::saved_steps(run_) > 0,
                    .permanent = status.failure.permanent,
                    .attempts_without_progress = runs::attempts_without_progress(attempts_, runs::saved_steps(run_)),
                    .restarts_done = restarts,
                    .job_restarts = job_restarts_};
  if (!status.failure.reason.empty() && outcome.code < core::kKilledBySignal)
    ending.outcome.cause = status.failure.reason;
  if (outcome.code == kExitFinished || !allocation_.owns_batch_job()) return ending;
  try {
    ending.job =
        slurm::Client(environment_).retrying_until(job_->last_moment()).job(slurm::own_job_id(environment_)).known();
  } catch (const Error& error) {
    core::log_warning(error.what());
  }
  if (ending.job) job_ = ending.job;
  if (!ending.job)
    core::log_warning("Slurm does not say why the job is ending, so it is not requeued",
                      "submit the same command again to go on");
  return ending;
}

std::optional<std::string> Controller::flush_mirror(Seconds limit, StopMonitor& stops, bool read_back) {
  if (!mirror_) return std::nullopt;
  const core::Stopwatch waited;
  const int interrupts = stops.interrupts();
  const auto give_up = [&] {
    stops.check(nullptr);
    return waited.elapsed() > limit || stops.interrupts() > std::min(interrupts, 1);
  };
  return mirror_->flush(give_up, read_back);
}

int Controller::conclude(Decision decision, StopMonitor& stops) {
  allocation_.release_gpus();
  const bool requeue = decision.next == Decision::Next::requeue;
  // The requeue must be asked for while the job still lives.
  const Seconds left(requeue && job_ && job_->end_time ? *job_->end_time - core::wall_time() - 5
                                                       : request_.mirror_wait.count());
  if (mirror_) run_.set_state(State::running, "waiting for the last upload to the mirror");
  // A hook may switch the machine off, and no hook follows a requeue.
  const auto unmirrored = flush_mirror(std::min(left, request_.mirror_wait), stops, decision.state != State::queued);
  if (unmirrored && decision.state != State::queued) {
    core::log_error(Error("the mirror does not have the latest state: " + *unmirrored,
                          "it is all in " + run_.path().string() + "; run the same command again to upload it"));
    decision.reason += std::string(decision.reason.empty() ? "" : "; ") + "not verified at the mirror";
    if (code_ == kExitFinished) code_ = kExitFailed;
  }
  record_end(decision);
  if (requeue) decision = continue_later(decision, *job_, request_, run_, environment_);
  if (decision.state != State::queued) run_.clear_stop_request();
  if (decision.state == State::stopped || decision.state == State::queued)
    core::log_notice(decision.reason +
                     (decision.state == State::queued ? "; the run goes on in a later start of the job" : ""));
  if (decision.state == State::failed && automatic_) core::log_notice("giving up: " + decision.reason);
  if (decision.state == State::queued) return code_;
  if (!unmirrored) flush_mirror(Seconds(20), stops, false);  // only the final status is left
  mirror_.reset();
  // The hook's output should follow the run's, but it must not wait for a reader that has gone.
  const auto has_gone = [](Seconds stalled) { return stalled > Seconds(1); };
  core::drain_console(has_gone);
  run_hook(decision.state, unmirrored.has_value(), request_, run_, environment_, stops);
  // Unless we were asked to end, a pager may take its time over the rest.
  if (stops.cause() == StopCause::none) core::drain_console([&](Seconds) { return stops.next_stop_signal() != 0; });
  return code_;
}

}  // namespace gputrain::launch
