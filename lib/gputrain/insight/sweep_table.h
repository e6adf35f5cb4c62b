#pragma once

#include <set>

#include "gputrain/core/error.h"
#include "gputrain/formats/json.h"
#include "gputrain/launch/sweep/folder.h"
#include "gputrain/slurm/queue_cache.h"

namespace gputrain::insight {

/// The runs of a sweep side by side, the best first.
class SweepTable {
 public:
  /// Without a goal it ranks by validation accuracy, and then by the losses. With `queue` it finds out whether a run
  /// that has recorded no end is still alive.
  SweepTable(const std::vector<sweep::Record>& records, std::optional<runs::MetricGoal> goal, slurm::QueueCache* queue);

  const Json& json() const { return rows_; }
  /// The heading, and then a row for each run.
  std::vector<std::vector<std::string>> cells() const;
  std::string csv() const;

  /// Why the runs are not ranked, although they have logged metrics or have finished.
  std::optional<Error> missing_metric() const;

 private:
  /// The keys of a row that hold metrics, each with its heading.
  std::vector<std::pair<std::string, std::string>> columns() const;
  Json read_row(const sweep::Record& record);

  std::optional<runs::MetricGoal> goal_;
  Json rows_ = Json::array();
  /// Of all runs, in the order given.
  std::vector<std::string> setting_names_;
  /// The names of the runs do not show all their settings.
  bool shows_settings_ = false;
  std::set<std::string, std::less<>> logged_;
};

}  // namespace gputrain::insight
