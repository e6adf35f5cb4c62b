#pragma once

#include <cstdint>
#include <string>

#include "gputrain/formats/json.h"

namespace gputrain::runs {

/// `stalled` is only observed, and never stored. `unknown` is a state that a later release has stored.
enum class State { unknown, queued, running, stalled, finished, stopped, failed };
std::string name_of(State state);
/// Whether only the user can make the run go on.
bool has_ended(State state);

/// The content of status.json. A field that has its default value is not known, and most are then left out of the file.
struct Status {
  struct Failure {
    std::string reason;
    /// Another attempt would fail in the same way.
    bool permanent = false;
  };
  struct Mirror {
    std::string destination;
    /// The newest checkpoint that is verified there. The steps of several fits are added up.
    std::int64_t step = 0;
    double upload_seconds = 0;
    std::string error;
    bool operator==(const Mirror&) const = default;
  };

  State state = State::queued;
  std::string reason;
  /// When the file was written, in seconds since 1970.
  double updated = 0;
  std::int64_t step = 0;
  std::int64_t total_steps = 0;
  double step_seconds = 0;
  int world_size = 0;
  std::string backend;
  std::string host;
  int pid = 0;
  bool resumable = false;
  /// The program is built on the Trainer.
  bool trainer = false;

  std::string job_id;
  int job_restarts = -1;
  /// What sbatch answered, "ID;CLUSTER", if it chose a cluster.
  std::string submitted_as;
  int attempt = 0;
  int exit_code = -1;
  Failure failure;
  /// The program has saved because it was asked to stop, and has more to do.
  bool saved_to_stop = false;

  std::int64_t checkpoint_step = 0;
  double checkpoint_time = 0;
  std::int64_t checkpoint_bytes = 0;
  double save_seconds = 0;
  Mirror mirror;
  /// The measurements of `gputrain plan` and `gputrain doctor`.
  Json trial = Json::object();
  /// The fit that `step` and `total_steps` are of, unless it is the one at the top of the run directory.
  std::string fit;

  /// Whether the file was there and could be read.
  bool exists = false;
  /// The keys that a later release has added.
  Json unknown_keys = Json::object();

  bool has_mirror() const { return !mirror.destination.empty(); }
  /// The cluster of the job; empty for the default one.
  std::string cluster() const;
  /// `element` is "_N" for an element of an array, and otherwise empty.
  void set_job(const std::string& id, const std::string& element, const std::string& cluster);
  void set_state(State now, std::string why = "") { std::tie(state, reason) = std::pair(now, std::move(why)); }
  /// A finished run that refuses a later start stays finished.
  void refuse_start(const std::string& why) { set_state(State::finished, "a later start was refused: " + why); }
};

/// Null counts as absent. A status with a value of the wrong type is damaged, and does not exist.
Status status_from(Json object);
Json json_of(const Status& status);

}  // namespace gputrain::runs
