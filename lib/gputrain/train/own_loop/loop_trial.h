#pragma once

#include "gputrain/core/clock.h"
#include "gputrain/formats/json.h"
#include "gputrain/runs/trial_phase.h"

namespace gputrain::train {

/// Times the steps of a program's own loop for `gputrain plan` and `gputrain doctor`, which set GPUTRAIN_TRIAL.
class LoopTrial {
 public:
  /// The first step begins now. `catch_up` waits until the GPU has done what it was given.
  LoopTrial(Seconds budget, std::function<void()> catch_up) : budget_(budget), catch_up_(std::move(catch_up)) {}

  /// Counts a step that has ended. True once enough have been timed.
  bool count_step();
  /// For the status.
  Json measurements() const;

 private:
  struct Phase {
    std::int64_t steps = 0;
    double seconds = 0;
  };

  Seconds budget_;
  std::function<void()> catch_up_;
  double began_ = core::wall_time();
  core::Stopwatch timer_;
  runs::TrialPhase now_ = runs::TrialPhase::warm_up;
  Phase warm_up_;
  Phase timed_;
  std::int64_t steps_to_go_ = 1;
};

}  // namespace gputrain::train
