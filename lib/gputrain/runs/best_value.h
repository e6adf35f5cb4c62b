#pragma once

#include <cstdint>
#include <optional>

#include "gputrain/runs/metric_goal.h"
#include "gputrain/runs/run_directory.h"

namespace gputrain::runs {

struct BestValue {
  MetricGoal goal;
  double value = 0;
  std::int64_t step = 0;
};

/// The best value in a fit's metrics, of the metric that chose its best weights. Without one, it is of `val_accuracy`,
/// `val_loss`, another validation metric, or any metric, in that order, as far as its name gives a direction.
std::optional<BestValue> best_value(const RunDirectory& fit);

}  // namespace gputrain::runs
