#include "gputrain/train/own_loop/loop_trial.h"

namespace gputrain::train {

bool LoopTrial::count_step() {
  if (steps_to_go_ == 0) return true;
  Phase& phase = now_ == runs::TrialPhase::warm_up ? warm_up_ : timed_;
  if (steps_to_go_ == 1) catch_up_();
  ++phase.steps;
  phase.seconds += timer_.lap().count();
  if (--steps_to_go_ == 0) steps_to_go_ = runs::next_trial_steps(now_, budget_, phase.steps, Seconds(phase.seconds));
  if (steps_to_go_ == 0 && std::exchange(now_, runs::TrialPhase::timed) == runs::TrialPhase::warm_up) steps_to_go_ = 1;
  return steps_to_go_ == 0;
}

Json LoopTrial::measurements() const {
  const auto figures = [](const Phase& phase) { return Json{{"steps", phase.steps}, {"seconds", phase.seconds}}; };
  // A run may be shorter than the warm-up.
  return {{"began", began_},
          {"ended", core::wall_time()},
          {"warm_up", figures(warm_up_)},
          {"timed", figures(timed_.steps > 0 ? timed_ : warm_up_)}};
}

}  // namespace gputrain::train
