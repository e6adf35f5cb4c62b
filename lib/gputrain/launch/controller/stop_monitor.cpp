#include "gputrain/launch/controller/stop_monitor.h"

#include "gputrain/core/log.h"
#include "gputrain/core/stop_signals.h"
#include "gputrain/runs/deadline.h"
#include "gputrain/slurm/client.h"
#include "gputrain/slurm/variables.h"

namespace gputrain::launch {

namespace {

std::vector<int> watched_signals() {
  std::vector<int> numbers = core::stop_signal_numbers();
  numbers.insert(numbers.end(), {SIGCHLD, SIGPIPE, SIGTSTP, SIGXFSZ});
  return numbers;
}

}  // namespace

StopMonitor::StopMonitor(const RunRequest& request, const runs::RunDirectory* run, const Environment& environment,
                         std::optional<double> job_end)
    : request_(request), run_(run), environment_(environment), job_end_(job_end), signals_(watched_signals()) {}

void StopMonitor::begin(StopCause cause, const std::string& reason) {
  if (cause_ != StopCause::none) return;
  cause_ = cause;
  since_stop_.lap();
  core::log_notice(
      fmt::format("stopping because of {}{}", reason, interrupts_ > 0 ? "; press Ctrl-C again to stop at once" : ""));
  try {
    // A library in the program may swallow the signal, but not this.
    if (run_ != nullptr) run_->request_stop(reason, false);
  } catch (const Error&) {
    resumable_ = false;  // so that a signal is sent at once
  }
}

bool StopMonitor::give_way(const std::string& reason) {
  if (cause_ != StopCause::none || run_->stop_request()) return false;
  begin(StopCause::others_turn, reason);
  return true;
}

void StopMonitor::carry_on() {
  if (!run_->user_requested_stop()) run_->clear_stop_request();
  cause_ = StopCause::none;
  signalled_ = false;
}

void StopMonitor::take_signal(int signal, RankProcesses* ranks) {
  if (signal == SIGCHLD || signal == SIGPIPE || signal == SIGXFSZ) return;
  if (signal == SIGTSTP) {
    if (ranks != nullptr) ranks->suspend();
    if (ranks == nullptr) ::raise(SIGSTOP);
    return;
  }
  if (signal == SIGINT && ++interrupts_ > 1 && ranks != nullptr) return ranks->kill();
  if (signal_ == 0 || signal_ == SIGUSR1) signal_ = signal;
  begin(StopCause::signal, core::stop_signal_name(signal));
  // Slurm's warning may follow that of our own clock, and would interrupt the program's handler in its save.
  const bool is_repeat = signalled_ && signal == SIGUSR1 && request_.resumes_by_itself;
  if (ranks != nullptr && !is_repeat) ranks->stop(signal);
  signalled_ = ranks != nullptr;
}

// A save or a step that was timed across a suspension seems that much longer, until a later save replaces the figure.
Seconds StopMonitor::margin(runs::Status status) {
  constexpr Seconds kMaxGap(5);
  const double now = core::wall_time();
  if (const Seconds gap(now - std::exchange(looked_, now)); gap > kMaxGap && gap.count() < now) {
    woke_ = now;
    suspended_ = gap;
  }
  const bool is_inflated = status.checkpoint_time - status.save_seconds < woke_;
  if (woke_ == 0 || !is_inflated) return margin_ = runs::stop_margin(status);
  constexpr double kStillMeasured = 1e-3;  // zero would mean that nothing was timed
  for (double* seconds : {&status.save_seconds, &status.step_seconds})
    *seconds = std::max(*seconds - suspended_.count(), std::min(*seconds, kStillMeasured));
  return std::max(margin_, runs::stop_margin(status));
}

void StopMonitor::enforce_deadline(RankProcesses& ranks) {
  // A save that is nearly done is worth a little more of the machine's time.
  constexpr Seconds kMinGrace(30);
  const Seconds grace = std::max(kMinGrace, margin_);
  if (!request_.deadline || killed_ || core::wall_time() < *request_.deadline + grace.count() ||
      since_stop_.elapsed() < grace + Seconds(5))
    return;
  killed_ = true;
  core::log_notice("the program has not stopped although the deadline has passed, so it is killed");
  ranks.kill();
}

int StopMonitor::next_stop_signal() {
  const std::vector<int> stops = core::stop_signal_numbers();
  while (const int signal = signals_.next()) {
    if (std::ranges::count(stops, signal) > 0) return signal;
  }
  return 0;
}

void StopMonitor::check_clocks() {
  const runs::Status status = run_->status();
  resumable_ = status.resumable;
  const Seconds needed = margin(status);
  const auto is_near = [&](double end, bool warns_early) {
    const Seconds early = warns_early ? default_warning_time(Seconds(end - began_)) : Seconds(0);
    return core::wall_time() + std::max(needed, early).count() >= end;
  };
  if (request_.deadline && is_near(*request_.deadline, request_.resumes_by_itself))
    return begin(StopCause::deadline, "the deadline");
  // A program that cannot save may as well use its last seconds. Slurm needs a few of its own.
  constexpr double kSlurmSeconds = 10;
  // `submit` asks for Slurm's warning only if it knows that the program can resume.
  const bool warns_early = request_.resumes_by_itself || !request_.traits.resumable;
  if (!resumable_ || !job_end_ || !is_near(*job_end_ - kSlurmSeconds, warns_early)) return;
  // It may have been given more time. The wait is short, since it uses up the time for the last save.
  const auto job =
      slurm::Client(environment_).with_timeout(Seconds(kSlurmSeconds / 2)).job(slurm::own_job_id(environment_));
  if (job.value.end_time > job_end_) {
    job_end_ = job.value.end_time;
  } else {
    begin(StopCause::time_limit, "the job's time limit");
  }
}

void StopMonitor::check(RankProcesses* ranks) {
  while (const int signal = signals_.next()) take_signal(signal, ranks);
  if (run_ != nullptr && (!since_check_ || since_check_->elapsed() > Seconds(0.5) || ranks == nullptr)) {
    since_check_.emplace();
    if (!run_->is_writer()) return ranks != nullptr ? ranks->kill() : void();
    if (cause_ == StopCause::none) check_clocks();
    if (run_->user_requested_stop()) {
      begin(StopCause::user, "`gputrain stop`");
      cause_ = StopCause::user;
    }
  }
  if (cause_ != StopCause::none && ranks != nullptr) enforce_deadline(*ranks);
  // A program that reads the stop request needs no signal, which would kill it while it is starting up.
  if (cause_ == StopCause::none || signalled_ || ranks == nullptr ||
      (resumable_ && !request_.resumes_by_itself && since_stop_.elapsed() < Seconds(30)))
    return;
  signalled_ = true;
  ranks->stop(request_.resumes_by_itself ? SIGUSR1 : SIGTERM);
}

}  // namespace gputrain::launch
