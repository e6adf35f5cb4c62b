#pragma once

#include <optional>

#include "gputrain/formats/json.h"
#include "gputrain/runs/metric_goal.h"
#include "gputrain/train/trainer.h"

namespace gputrain::train {

/// The goal that `options.best_metric` names, without "val_"; none if it is empty.
std::optional<runs::MetricGoal> asked_goal(const TrainerOptions& options);

/// Follows the validations of a fit: which metric says what is best, and how long it has not improved.
class BestTracker {
 public:
  explicit BestTracker(const TrainerOptions& options) : options_(options) {}

  /// What a checkpoint keeps.
  struct Record {
    /// The goal that the options named, or "". There is none before the first validation.
    std::string asked;
    /// The last validation that counted as an improvement. Its step is 0 if there has been none.
    std::int64_t step = 0;
    double score = 0;
    std::int64_t validations_since = 0;
  };
  Json save() const;
  /// Throws if the options name another metric than before, and do not accept that.
  void restore(const Json& saved, const std::string& run);

  /// Throws if the options name a metric that is not there, or need one and none can be chosen.
  std::optional<runs::MetricGoal> goal_among(const Trainer::Metrics& metrics) const;
  /// Returns why the fit is over, once the patience is used up.
  std::optional<std::string> add(std::int64_t step, const runs::MetricGoal& goal, double value);

 private:
  std::string asked() const;

  const TrainerOptions& options_;
  std::optional<Record> record_;
};

/// The highest "accuracy", or else the lowest "loss".
std::optional<runs::MetricGoal> default_goal(const Trainer::Metrics& metrics);
/// "mae, r2".
std::string metric_names(const Trainer::Metrics& metrics);

}  // namespace gputrain::train
