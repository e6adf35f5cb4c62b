#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "gputrain/comm/channel.h"
#include "gputrain/train/data_parallel.h"

namespace gputrain::train {

/// What the program has logged since the last line of metrics. It is added up in one tensor on the device, so the host
/// does not wait, and a captured graph goes on adding.
class LoggedValues {
 public:
  explicit LoggedValues(torch::Device device);

  enum class Kind { mean, count };
  /// Does nothing unless it is recording. If no Recording exists, it warns once.
  void add(const std::string& name, Kind kind, const Loss& value);

  /// Switches recording on or off for a while.
  class Recording {
   public:
    Recording(LoggedValues& values, bool on) : values_(values), was_on_(std::exchange(values.is_recording_, on)) {}
    Recording(const Recording&) = delete;
    Recording& operator=(const Recording&) = delete;
    ~Recording() { values_.is_recording_ = was_on_; }

   private:
    LoggedValues& values_;
    std::optional<bool> was_on_;
  };

  const torch::Tensor& totals() const { return totals_; }

  /// All ranks call these. `gather` gives rank 0 what each rank has so far, for a checkpoint.
  Json gather(comm::Channel& channel) const;
  void restore(const Json& gathered, int rank, int ranks);
  /// Gives rank 0 the means, and the counts per second, under their names in the metrics. Starts afresh.
  Json take(comm::Channel& channel, double seconds);

 private:
  struct Entry {
    std::int64_t row = 0;
    Kind kind = Kind::mean;
  };
  torch::Tensor row_of(const std::string& name, Kind kind);

  std::map<std::string, Entry> entries_;
  /// A sum and a weight in each row.
  torch::Tensor totals_;
  std::optional<bool> is_recording_;
  bool has_warned_ = false;
};

}  // namespace gputrain::train
