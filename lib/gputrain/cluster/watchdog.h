#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "gputrain/core/clock.h"
#include "gputrain/core/error.h"
#include "gputrain/formats/json.h"

namespace gputrain::cluster {

/// What a rank says of itself several times a second.
struct Heartbeat {
  std::int64_t step = 0;
  std::string phase = "start-up";
  /// In this phase, using the processor counts as progress: it is the user's own code, or an evaluation.
  bool may_take_long = true;
  bool waiting = false;  ///< For other ranks.
  bool traced = false;
  std::int64_t progress = 0;
  std::int64_t collectives = 0;
  double cpu_seconds = 0;
  double busy_seconds = 0;  ///< Spent on its own part of training steps.
  /// The phase may take long, but is a step of training, so it is a hang if nothing is done and nobody waits.
  bool must_work = false;
};

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Heartbeat, step, phase, may_take_long, waiting, traced, progress,
                                                collectives, cpu_seconds, busy_seconds, must_work)

struct Hang {
  enum class Kind {
    left_early,   ///< The rank has finished, and others wait for it.
    frozen,       ///< The rank sends no heartbeats.
    all_waiting,  ///< Every rank waits for the others.
    stuck,        ///< No rank makes progress, and these hold up the others.
  };
  Kind kind;
  /// The likeliest cause first.
  std::vector<int> ranks;
};

/// Decides from the ranks' heartbeats whether the job hangs, and who holds it up. Rank 0 of a program on the library
/// has one, and the controller has one for a Python script.
class Watchdog {
 public:
  explicit Watchdog(Seconds timeout) : timeout_(timeout) {}

  void joined(int rank, const std::string& host, Seconds now);
  void hear(int rank, const Heartbeat& beat, Seconds now);
  /// For a rank that a debugger has stopped, and that therefore cannot say so.
  void excuse(int rank, Seconds now);
  void left(int rank) { ranks_[rank].left = true; }
  /// For a rank that nobody is known to wait for.
  void forget(int rank, Seconds now);
  bool knows(int rank) const { return ranks_.contains(rank); }
  bool is_quiet(int rank, Seconds now) const {
    return !ranks_.at(rank).left && now - ranks_.at(rank).heard > timeout_ / 2;
  }
  const Heartbeat& last_beat(int rank) const { return ranks_.at(rank).beat; }
  const std::string& host_of(int rank) const { return ranks_.at(rank).host; }
  std::optional<Hang> find_hang(Seconds now) const;

  /// "rank 3 on n2, at step 120 in backward". For a rank that has fallen silent, that is only its last beat.
  std::string describe(int rank, bool silent = false) const;
  /// The hang, as the error of a program on the library.
  std::optional<Error> verdict(Seconds now) const;
  /// A warning about a rank that the others keep waiting for; empty most of the time.
  std::string slow_rank(Seconds now);

 private:
  struct Rank {
    std::string host;
    Heartbeat beat;
    Seconds heard{};

    double busy_mark = 0;
    bool left = false;
    std::optional<Seconds> named_slow;
  };

  std::map<int, Rank> ranks_;
  Seconds timeout_;
  Seconds progressed_{};
  Seconds window_start_{};
};

}  // namespace gputrain::cluster
