#include "gputrain/launch/sweep/local_sweep.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <numeric>

#include "gputrain/core/log.h"
#include "gputrain/core/socket.h"
#include "gputrain/core/stop_signals.h"
#include "gputrain/core/text.h"
#include "gputrain/runs/metrics.h"

namespace gputrain::sweep {

namespace {

std::vector<int> stop_and_child_signals() {
  auto numbers = core::stop_signal_numbers();
  numbers.push_back(SIGCHLD);
  return numbers;
}

std::vector<double> read_scores(const Path& directory, const runs::MetricGoal& goal) {
  std::vector<double> scores;
  runs::read_metrics(runs::RunDirectory(directory), [&](const runs::MetricsLine& line) {
    if (const auto value = line.find(goal.name)) scores.push_back(goal.score(*value));
  });
  return scores;
}

}  // namespace

LocalSweep::LocalSweep(Options options, const std::vector<Run>& runs, Environment environment)
    : options_(std::move(options)),
      runs_(runs),
      environment_(std::move(environment)),
      signals_(stop_and_child_signals()),
      stop_request_(last_stop_request(options_.folder)) {}

void LocalSweep::start_some(std::list<std::size_t>& waiting) {
  for (auto next = waiting.begin(); next != waiting.end() && std::ssize(active_) < options_.parallel;) {
    const Run& run = runs_[*next];
    // The runs of a sweep that was killed take a while to save.
    if (runs::RunDirectory(run.record.directory).is_live()) {
      if (!std::exchange(has_said_waiting_, true))
        core::log_notice(fmt::format("waiting for {}, which is still running", run.record.directory.string()));
      ++next;
      continue;
    }
    if (!run.is_done()) {
      const Command launcher = {core::own_executable(), "run", "--run-dir", run.record.directory};
      const core::Descriptor nothing(::open("/dev/null", O_RDWR | O_CLOEXEC));
      const core::SpawnOptions quiet{
          .input = nothing.get(), .output = nothing.get(), .errors = nothing.get(), .orphan_signal = SIGTERM};
      active_.emplace_back(
          *next,
          core::concatenated(core::concatenated(launcher, options_.run_options), core::concatenated({"--"}, run.program)),
          environment_, quiet);
      core::log_notice("started " + run.record.directory.string());
    }
    next = waiting.erase(next);
  }
}

void LocalSweep::pass_on_stops() {
  const auto stop_all = [&](int signal) {
    is_stopping_ = true;
    for (const Active& active : active_) active.process.signal(signal);
  };
  while (const int signal = signals_.next()) {
    if (signal != SIGCHLD) stop_all(signal);
  }
  if (is_stopping_ || last_stop_request(options_.folder) == stop_request_) return;
  core::log_notice("stopping because of `gputrain stop`");
  is_stopping_ = true;
  // That command asks the runs itself, but it cannot see one that is only just starting.
  for (const Active& active : active_) {
    if (!runs::RunDirectory(runs_[active.index].record.directory).stop_request()) active.process.signal(SIGTERM);
  }
}

void LocalSweep::pause_at_rung(Active& active) const {
  if (rung_ == 0 || active.is_pausing || core::wall_time() < active.next_look) return;
  const runs::RunDirectory run(runs_[active.index].record.directory);
  const core::Stopwatch reading;
  const bool has_arrived = std::ssize(read_scores(run.path(), goal_)) >= rung_;
  // The whole file is read, since a resume rewrites its end. That may take a hundredth of the time.
  active.next_look = core::wall_time() + 100 * reading.elapsed().count();
  if (!has_arrived || run.stop_request()) return;
  run.request_stop("its sweep's next comparison", options_.pauses_by_signal);
  active.is_pausing = true;
}

void LocalSweep::record_end(const Active& active, int code) {
  const Record& record = runs_[active.index].record;
  const runs::RunDirectory run(record.directory);
  if (active.is_pausing && run.status().state == runs::State::stopped) {
    run.set_state(runs::State::stopped, "paused by its sweep, until the next comparison");
    return core::log_notice(record.directory.string() + " paused");
  }
  codes_[active.index] = code;
  if (code == kExitFinished) write_record(record);
  const std::string reason = run.status().reason;
  core::log_notice(fmt::format("{} {}{}", record.directory.string(),
                               code == kExitFinished ? "finished" : core::describe_exit(code),
                               reason.empty() ? "" : ": " + reason));
  if (rung_ > 0 && code == kExitFinished && read_scores(run.path(), goal_).empty()) {
    core::log_notice(fmt::format("no more runs are started, since that one never logged {}", goal_.name));
    is_stopping_ = true;
    for (const Active& other : active_) other.process.signal(SIGTERM);
  }
}

void LocalSweep::run_round(std::list<std::size_t> waiting) {
  while (true) {
    pass_on_stops();
    if (is_stopping_) waiting.clear();
    start_some(waiting);
    if (active_.empty() && waiting.empty()) return;
    core::wait_readable(signals_.fd(), Seconds(rung_ > 0 ? 0.1 : 0.5));
    for (Active& active : active_) pause_at_rung(active);
    active_.remove_if([&](Active& active) {
      const auto code = active.process.poll();
      if (code) record_end(active, *code);
      return code.has_value();
    });
  }
}

void LocalSweep::record_dropped(const Round& round) {
  for (std::size_t i = 0; i < runs_.size(); ++i) {
    const std::int64_t rung = round.dropped.contains(i) ? round.dropped.at(i) : 0;
    if (std::exchange(dropped_[i], rung) == rung) continue;
    Record record = read_record(runs_[i].record.directory);
    record.dropped_after = rung;
    write_record(record);
    const runs::RunDirectory run(record.directory);
    if (rung == 0 || run.status().state == runs::State::finished || run.is_live()) continue;
    const std::string reason =
        fmt::format("dropped by its sweep after {} of {}", core::counted(rung, "value"), goal_.name);
    run.set_state(runs::State::stopped, reason);
    core::log_notice(fmt::format("{} was {}", run.path().string(), reason));
  }
}

int LocalSweep::exit_code() const {
  int result = is_stopping_ ? kExitStopped : kExitFinished;
  for (const auto& [index, code] : codes_) {
    if (code != kExitFinished && (result == kExitFinished || result == kExitStopped)) result = code;
  }
  return result;
}

int LocalSweep::run_all() {
  std::list<std::size_t> all(runs_.size());
  std::iota(all.begin(), all.end(), 0);
  run_round(std::move(all));
  return exit_code();
}

int LocalSweep::run_halving(const Halving& halving, const runs::MetricGoal& goal) {
  goal_ = goal;
  while (!is_stopping_) {
    std::vector<Contender> contenders;
    for (std::size_t i = 0; i < runs_.size(); ++i) {
      using State = Contender::State;
      const State state = runs_[i].is_done() ? State::finished : codes_.contains(i) ? State::out : State::can_go_on;
      contenders.push_back({read_scores(runs_[i].record.directory, goal), state});
    }
    const Round round = next_round(contenders, halving);
    record_dropped(round);
    if (round.runs.empty()) break;
    rung_ = round.rung;
    core::log_notice(fmt::format(
        "training {} {}", core::counted(std::ssize(round.runs), "run"),
        rung_ == 0 ? "to the end" : fmt::format("up to {} of {}", core::counted(rung_, "value"), goal.name)));
    run_round({round.runs.begin(), round.runs.end()});
  }
  return exit_code();
}

}  // namespace gputrain::sweep
