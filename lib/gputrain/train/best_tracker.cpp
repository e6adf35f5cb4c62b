#include "gputrain/train/best_tracker.h"

#include "gputrain/core/error.h"
#include "gputrain/core/text.h"
#include "gputrain/train/settings.h"

namespace gputrain::train {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(BestTracker::Record, asked, step, score, validations_since)

std::optional<runs::MetricGoal> asked_goal(const TrainerOptions& options) {
  constexpr std::string_view kPrefix = "val_";
  const std::string& text = options.best_metric;
  if (text.empty()) return std::nullopt;
  return runs::parse_goal(text.starts_with(kPrefix) ? text.substr(kPrefix.size()) : text, "the best metric");
}

std::optional<runs::MetricGoal> default_goal(const Trainer::Metrics& metrics) {
  for (const char* name : {"accuracy", "loss"}) {
    if (metrics.contains(name)) return runs::usual_goal(name);
  }
  return std::nullopt;
}

std::string metric_names(const Trainer::Metrics& metrics) {
  std::vector<std::string> names;
  for (const auto& [name, value] : metrics) {
    if (name != "samples") names.push_back(name);
  }
  return names.empty() ? "nothing" : core::join(names, ", ");
}

std::string BestTracker::asked() const {
  const auto goal = asked_goal(options_);
  return goal ? goal->text() : "";
}

Json BestTracker::save() const { return record_ ? Json(*record_) : Json(); }

void BestTracker::restore(const Json& saved, const std::string& run) {
  if (!saved.is_object()) return;
  const Record record = saved;
  if (!check_unchanged({{"best-metric", record.asked}}, {{"best-metric", asked()}}, options_.accept_change, run))
    record_ = record;
}

std::optional<runs::MetricGoal> BestTracker::goal_among(const Trainer::Metrics& metrics) const {
  if (auto goal = asked_goal(options_)) {
    if (metrics.contains(goal->name)) return goal;
    throw InputError(
        fmt::format("the best metric is '{:.80}', but the validation gives {}", goal->name, metric_names(metrics)),
        "name one of those; the run then goes on from its checkpoint");
  }
  if (auto goal = default_goal(metrics)) return goal;
  std::vector<runs::MetricGoal> known;
  for (const auto& [name, value] : metrics) {
    if (const auto goal = runs::usual_goal(name)) known.push_back(*goal);
  }
  if (known.size() == 1) return known[0];
  if (options_.patience == 0) return std::nullopt;
  throw InputError("early stopping needs to know which metric to follow, of " + metric_names(metrics),
                   "set --best-metric, or TrainerOptions::best_metric, to NAME:max or NAME:min");
}

std::optional<std::string> BestTracker::add(std::int64_t step, const runs::MetricGoal& goal, double value) {
  Record& record = record_ ? *record_ : record_.emplace(Record{.asked = asked()});
  const double score = goal.score(value);
  if (std::isfinite(score) && (record.step == 0 || score > record.score + options_.min_delta)) {
    record = {record.asked, step, score, 0};
  } else {
    ++record.validations_since;
  }
  if (options_.patience == 0 || record.validations_since < options_.patience) return std::nullopt;
  return fmt::format("val_{} has not improved in {}, since step {}", goal.name,
                     core::counted(record.validations_since, "validation"), record.step);
}

}  // namespace gputrain::train
