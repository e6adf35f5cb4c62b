#pragma once

#include <map>
#include <string>
#include <vector>

#include "gputrain/insight/status/run_state.h"
#include "gputrain/runs/attempts.h"
#include "gputrain/runs/evaluations.h"
#include "gputrain/runs/fits.h"

namespace gputrain::insight {

/// One metric, in a bounded number of points. Neighbours are merged as it grows, and keep their
/// extremes, so that a spike stays in sight.
class Series {
 public:
  static constexpr std::size_t kMaxPoints = 1000;

  void add(double step, double value);
  double last() const { return last_; }
  double mean() const;
  double highest() const;
  double lowest() const;
  /// Arrays `step` and `mean`; and `low` and `high` once points have been merged.
  Json points() const;

 private:
  struct Point {
    double step_sum = 0;
    double sum = 0;
    double low = 0;
    double high = 0;
    double count = 0;

    void merge(const Point& other);
  };

  std::vector<Point> points_;
  double values_per_point_ = 1;
  double last_ = 0;
};

/// A program may train several times, and most train once.
struct FitHistory : runs::FitDirectory {
  std::map<std::string, Series, std::less<>> series;
};

/// What a run's files say about its past.
struct History {
  /// Further names are passed over, and the report says so.
  static constexpr std::size_t kMaxSeries = 512;

  /// At least one.
  std::vector<FitHistory> fits;
  bool has_more_series = false;
  /// Seconds over the whole run, by the names of the metrics, such as `data_seconds`.
  std::map<std::string, double, std::less<>> seconds;
  /// Each has an end, and a reason unless it finished.
  std::vector<runs::Attempt> attempts;
  /// The newest few results of --evaluate.
  std::vector<runs::Evaluation> evaluations;

  bool is_one_fit() const { return fits.size() == 1 && fits[0].name == runs::kTopFit; }
};

/// Reads metrics.jsonl in one pass and in bounded memory. Lines that are torn or damaged are passed over.
History read_history(const runs::RunDirectory& run, const RunState& now);

}  // namespace gputrain::insight
