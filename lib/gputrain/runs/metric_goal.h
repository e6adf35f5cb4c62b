#pragma once

#include <optional>
#include <string>

namespace gputrain::runs {

/// A metric, and the direction in which it gets better.
struct MetricGoal {
  std::string name;
  bool is_max = false;

  /// Higher is better.
  double score(double value) const { return is_max ? value : -value; }
  /// "mae:min".
  std::string text() const { return name + (is_max ? ":max" : ":min"); }
};

/// For a name such as "top5_accuracy" or "mae", whose words leave no doubt.
std::optional<MetricGoal> usual_goal(const std::string& name);

/// Reads NAME[:max|:min]. Throws an InputError about `what` if the direction is neither given nor usual.
MetricGoal parse_goal(const std::string& text, const std::string& what);

}  // namespace gputrain::runs
