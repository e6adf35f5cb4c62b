#pragma once

#include <cstdint>
#include <map>
#include <vector>

// Successive halving. A run is judged by its first values alone, so it does not matter how far it went before it
// paused. Nothing but those values is needed, so a sweep that was killed comes to the same decisions again.
namespace gputrain::sweep {

struct Halving {
  /// The first comparison is after this many values of the metric.
  std::int64_t first_rung = 1;
  /// One in this many runs goes on, to this many times as many values.
  std::int64_t factor = 2;
};

struct Contender {
  /// The values of the metric so far. Higher is better.
  std::vector<double> scores;
  /// A run is `out` if it has failed, or was stopped by hand.
  enum class State { can_go_on, finished, out } state = State::can_go_on;
};

struct Round {
  /// The contenders to run now. The sweep is over if there are none.
  std::vector<std::size_t> runs;
  /// They pause once they have this many values; with 0 they run to their end.
  std::int64_t rung = 0;
  /// The contenders that have lost so far, each with the rung at which it did.
  std::map<std::size_t, std::int64_t> dropped;
};

/// Of equal contenders, the earlier one goes on.
Round next_round(const std::vector<Contender>& contenders, const Halving& halving);

}  // namespace gputrain::sweep
