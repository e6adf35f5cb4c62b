#include "gputrain/launch/sweep/runner.h"

#include <fmt/format.h>
#include <numeric>

#include "gputrain/core/log.h"
#include "gputrain/core/socket.h"
#include "gputrain/core/stop_signals.h"
#include "gputrain/core/text.h"
#include "gputrain/runs/metrics.h"

namespace gputrain::sweep {

namespace {

constexpr const char* kPauseRequest = "its sweep's next comparison";

std::vector<int> stop_and_child_signals() {
  auto numbers = core::stop_signal_numbers();
  numbers.push_back(SIGCHLD);
  return numbers;
}

}  // namespace

Runner::Runner(Path folder, const std::vector<Run>& runs)
    : folder_(std::move(folder)),
      runs_(runs),
      signals_(stop_and_child_signals()),
      stop_request_(last_stop_request(folder_)) {}

std::vector<double> Runner::scores(std::size_t index) const {
  std::vector<double> found;
  runs::read_metrics(directory(index), [&](const runs::MetricsLine& line) {
    if (const auto value = line.find(goal_.name)) found.push_back(goal_.score(*value));
  });
  return found;
}

bool Runner::wait_for_stop(Seconds limit) {
  core::wait_readable(signals_.fd(), limit);
  while (const int signal = signals_.next()) {
    if (signal == SIGCHLD) continue;
    is_stopping_ = true;
    stop_runs(signal);
  }
  if (!is_stopping_ && last_stop_request(folder_) != stop_request_) {
    core::log_notice("stopping because of `gputrain stop`");
    is_stopping_ = true;
    stop_runs(0);  // that command cannot see a run that is only just starting
  }
  return is_stopping_;
}

void Runner::pause(std::size_t index, bool by_launcher) {
  const auto request = directory(index).stop_request();
  if (!request) directory(index).request_stop(kPauseRequest, by_launcher);
  if (!request || request->reason == kPauseRequest) pausing_.insert(index);
}

void Runner::pause_at_rung(std::size_t index, bool by_launcher) {
  if (core::wall_time() < next_look_[index] || has_ended(directory(index).status().state)) return;
  // A sweep that was killed may have asked for a pause. A run that has given its GPUs back must be asked again.
  if (directory(index).stop_request()) return pause(index, by_launcher);
  if (rung_ == 0) return;
  const core::Stopwatch reading;
  if (std::ssize(scores(index)) >= rung_) pause(index, by_launcher);
  // The whole file is read, since a resume rewrites its end. That may take a hundredth of the time.
  next_look_[index] = core::wall_time() + 100 * reading.elapsed().count();
}

void Runner::record_end(std::size_t index, int code, const std::string& reason) {
  const runs::RunDirectory run = directory(index);
  const bool was_asked = pausing_.erase(index) > 0;
  if (was_asked && code != kExitFinished && run.status().state == runs::State::stopped) {
    run.set_state(runs::State::stopped, "paused by its sweep, until the next comparison");
    return core::log_notice(run.path().string() + " paused");
  }
  codes_[index] = code;
  if (code == kExitFinished) write_record(runs_[index].record);
  core::log_notice(fmt::format("{} {}{}", run.path().string(),
                               code == kExitFinished ? "finished" : core::describe_exit(code),
                               reason.empty() ? "" : ": " + reason));
  const auto has_no_scores = [&](const Run& one) { return scores(&one - runs_.data()).empty(); };
  if (rung_ > 0 && code == kExitFinished && !is_stopping_ && std::ranges::all_of(runs_, has_no_scores)) {
    core::log_notice(fmt::format("the sweep stops, since that run never logged {}", goal_.name));
    is_stopping_ = true;
    stop_runs(0);
  }
}

void Runner::record_dropped(const Round& round) {
  for (std::size_t i = 0; i < runs_.size(); ++i) {
    const std::int64_t rung = round.dropped.contains(i) ? round.dropped.at(i) : 0;
    if (Record record = read_record(runs_[i].record.directory); std::exchange(record.dropped_after, rung) != rung)
      write_record(record);
    const runs::RunDirectory run = directory(i);
    const runs::Status status = run.status();
    const std::string reason =
        fmt::format("dropped by its sweep after {} of {}", core::counted(rung, "value"), goal_.name);
    if (rung == 0 || status.state != runs::State::stopped || status.reason == reason) continue;
    run.set_state(runs::State::stopped, reason);
    core::log_notice(fmt::format("{} was {}", run.path().string(), reason));
  }
}

int Runner::exit_code() const {
  int result = is_stopping_ ? kExitStopped : kExitFinished;
  for (const auto& [index, code] : codes_) {
    if (code != kExitFinished && (result == kExitFinished || result == kExitStopped)) result = code;
  }
  return result;
}

int Runner::run_all() {
  std::vector<std::size_t> members(runs_.size());
  std::iota(members.begin(), members.end(), 0);
  run_round(members);
  return exit_code();
}

int Runner::run_halving(const Halving& halving, const runs::MetricGoal& goal) {
  goal_ = goal;
  for (bool is_over = false; !is_over && !is_stopping_;) {
    std::vector<Contender> contenders;
    for (std::size_t i = 0; i < runs_.size(); ++i) {
      using State = Contender::State;
      const State state = runs_[i].is_done() ? State::finished : codes_.contains(i) ? State::out : State::can_go_on;
      contenders.push_back({scores(i), state});
    }
    const Round round = next_round(contenders, halving);
    record_dropped(round);
    rung_ = round.rung;
    is_over = round.runs.empty();
    const std::string end =
        rung_ == 0 ? "to the end" : fmt::format("up to {} of {}", core::counted(rung_, "value"), goal.name);
    if (!is_over) core::log_notice(fmt::format("training {} {}", core::counted(std::ssize(round.runs), "run"), end));
    run_round(round.runs);  // even with no members, since the jobs of dropped runs may be left
    record_dropped(round);
  }
  return exit_code();
}

}  // namespace gputrain::sweep
