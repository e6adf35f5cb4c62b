#include "gputrain/runs/best_value.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "gputrain/runs/metrics.h"

namespace gputrain::runs {

std::optional<BestValue> best_value(const RunDirectory& fit) {
  constexpr std::size_t kMaxNames = 2048;
  const Json stated = formats::object_field(fit.description(), "best");
  const MetricGoal chosen{"val_" + formats::text_field(stated, "metric"), formats::text_field(stated, "goal") == "max"};
  struct Metric {
    std::optional<MetricGoal> goal;
    std::optional<BestValue> best;
  };
  std::map<std::string, Metric> metrics;
  read_metrics(fit, [&](const MetricsLine& line) {
    for (const auto& [name, value] : line.numbers()) {
      if (!metrics.contains(name) && metrics.size() < kMaxNames)
        metrics[name].goal = name == chosen.name ? chosen : usual_goal(name);
      const auto found = metrics.find(name);
      if (found == metrics.end() || !std::isfinite(value)) continue;
      auto& [goal, best] = found->second;
      if (goal && (!best || goal->score(value) > goal->score(best->value)))
        best = {*goal, value, std::llround(line.step())};
    }
  });
  const auto preference = [&](const auto& metric) {
    const std::string& name = metric.first;
    return std::tuple(metric.second.best.has_value(), name == chosen.name, name == "val_accuracy", name == "val_loss",
                      name.starts_with("val") || name.starts_with("eval"), name == "loss");
  };
  return metrics.empty() ? std::nullopt : std::ranges::max_element(metrics, {}, preference)->second.best;
}

}  // namespace gputrain::runs
