#include "gputrain/insight/report/history.h"

#include <algorithm>
#include <cmath>

#include "gputrain/core/error.h"
#include "gputrain/runs/metrics.h"

namespace gputrain::insight {

namespace {

/// Each may add a million counts to the page.
constexpr std::size_t kMaxEvaluations = 8;

std::vector<runs::Attempt> attempts_of(const runs::RunDirectory& run, const RunState& now) {
  auto attempts = runs::read_attempts(run);
  const std::string created = formats::text_field(run.description(), "created");
  if (attempts.empty() && now.recorded.trainer && !created.empty()) {  // it was started without a launcher
    const int ranks = now.recorded.world_size;
    attempts.push_back({.started = core::parse_deadline(created, "the date in run.json", 0),
                        .ranks = std::max(ranks, 1),
                        .gpus = now.recorded.backend == "nccl" ? ranks : 0});
  }
  for (runs::Attempt& attempt : attempts) {
    if (attempt.ended > 0) continue;
    const bool is_last = &attempt == &attempts.back();
    attempt.reason = !is_last || now.state == runs::State::queued ? "killed, or its node was lost"
                     : now.state == runs::State::running          ? "still running"
                                                                  : now.reason;
    attempt.exit_code = is_last && now.state == runs::State::finished ? kExitFinished : kExitFailed;
    if (is_last && now.recorded.state != runs::State::queued) attempt.ended = now.recorded.updated;
  }
  return attempts;
}

void add_line(const runs::MetricsLine& line, double steps, History& history) {
  auto& all = history.fits.back().series;
  for (const auto& [name, value] : line.numbers()) {
    if (name == "step" || name == "time") continue;
    auto series = all.find(name);
    if (series == all.end() && all.size() < History::kMaxSeries) series = all.try_emplace(name).first;
    history.has_more_series |= series == all.end();
    if (series == all.end()) continue;
    series->second.add(line.step(), value);
    if (name.ends_with("_seconds")) history.seconds[name] += name == "val_seconds" ? value : value * steps;
  }
}

}  // namespace

void Series::Point::merge(const Point& other) {
  *this = {step_sum + other.step_sum, sum + other.sum, std::min(low, other.low), std::max(high, other.high),
           count + other.count};
}

void Series::add(double step, double value) {
  last_ = value;
  const Point point{step, value, value, value, 1};
  if (!points_.empty() && points_.back().count < values_per_point_) return points_.back().merge(point);
  if (points_.size() == kMaxPoints) {
    for (std::size_t i = 0; i < kMaxPoints / 2; ++i) {
      points_[i] = points_[2 * i];
      points_[i].merge(points_[2 * i + 1]);
    }
    points_.resize(kMaxPoints / 2);
    values_per_point_ *= 2;
  }
  points_.push_back(point);
}

double Series::mean() const {
  Point all;
  for (const Point& point : points_) all.merge(point);
  return all.sum / all.count;
}

double Series::highest() const { return std::ranges::max(points_, {}, &Point::high).high; }

double Series::lowest() const { return std::ranges::min(points_, {}, &Point::low).low; }

Json Series::points() const {
  Json arrays;
  for (const Point& point : points_) {
    arrays["step"].push_back(point.step_sum / point.count);
    arrays["mean"].push_back(point.sum / point.count);
    if (values_per_point_ == 1) continue;
    arrays["low"].push_back(point.low);
    arrays["high"].push_back(point.high);
  }
  return arrays;
}

History read_history(const runs::RunDirectory& run, const RunState& now) {
  History history{.attempts = attempts_of(run, now), .evaluations = runs::read_evaluations(run)};
  history.evaluations.resize(std::min(history.evaluations.size(), kMaxEvaluations));
  std::vector<double> last_seen(history.attempts.size(), 0.0);
  for (const runs::FitDirectory& fit : runs::list_fits(run)) {
    history.fits.push_back({fit, {}});
    double step_before = 0;
    runs::read_metrics(fit.directory, [&](const runs::MetricsLine& line) {
      add_line(line, std::max(line.step() - std::exchange(step_before, line.step()), 0.0), history);
      const auto time = line.find("time");
      const auto later = std::ranges::upper_bound(history.attempts, time.value_or(0), {}, &runs::Attempt::started);
      if (!time || later == history.attempts.begin()) return;
      double& last = last_seen[later - history.attempts.begin() - 1];
      last = std::max(last, *time);
    });
  }
  // An attempt that was killed lasted at least until its last line.
  for (std::size_t i = 0; i < last_seen.size(); ++i) {
    runs::Attempt& attempt = history.attempts[i];
    attempt.ended = std::max(attempt.ended > 0 ? attempt.ended : last_seen[i], attempt.started);
  }
  return history;
}

}  // namespace gputrain::insight
