// What `gputrain plan` and `gputrain doctor` ask for with GPUTRAIN_TRIAL: a few timed steps, part of an evaluation, and
// a save.
#include "gputrain/runs/trial_phase.h"
#include "gputrain/train/evaluation.h"
#include "gputrain/train/fit.h"

namespace gputrain::train {

void Fit::run_trial(Loader& loader) {
  const Seconds budget = core::parse_duration(environment_.text("GPUTRAIN_TRIAL"), "GPUTRAIN_TRIAL");
  const auto train_for = [&](runs::TrialPhase phase) {
    const core::Stopwatch timer;
    for (std::int64_t done = 0; step_ < total_steps_;) {
      const std::int64_t burst =
          channel_.from_rank_zero([&] { return runs::next_trial_steps(phase, budget, done, timer.elapsed()); });
      if (burst == 0) break;
      for (const std::int64_t end = done + burst; done < end && step_ < total_steps_; ++done) train_step(loader);
    }
    stepper_->catch_up();
    stepper_->window().seconds += since_step_.lap().count();
    return stepper_->window();
  };
  Json trial = {{"first_step", step_},
                {"began", core::wall_time()},
                {"total_steps", total_steps_},
                {"steps_per_epoch", sampler_.batches_left()},
                {"eval_every", options_.eval_every},
                {"batch_size", options_.batch_size},
                {"checkpoint_steps", options_.checkpoint_steps},
                {"checkpoint_seconds", options_.checkpoint_seconds},
                {"keep_checkpoints", options_.keep_checkpoints},
                {"checkpoint_bytes", state_->bytes()}};
  stepper_->window() = {};
  trial["warm_up"] = train_for(runs::TrialPhase::warm_up);
  if (step_ < total_steps_) stepper_->window() = {};
  trial["timed"] = train_for(runs::TrialPhase::timed);

  stepper_->end_epoch();
  if (validation_) {
    const core::Stopwatch timer;
    std::int64_t batches = 0;
    Seconds first{};
    evaluate(setup_, validation_, [&] {
      if (++batches == 1) first = timer.elapsed();
      return batches % 4 != 0 ||
             channel_.from_rank_zero([&] { return timer.elapsed() < std::min(Seconds(3), budget / 4); }).get<bool>();
    });
    const std::int64_t all = Sampler(validation_->size(), {.batch_size = evaluation_batch_size(setup_)}).batches_left();
    const double each = batches > 1 ? (timer.elapsed() - first).count() / static_cast<double>(batches - 1) : 0;
    trial["evaluation_seconds"] = first.count() + each * static_cast<double>(all - 1);
  }
  save();
  std::size_t gradient_bytes = 0;
  for (const Bucket& bucket : stepper_->replica().buckets()) gradient_bytes += bucket.gradients.nbytes();
  if (setup_.shards) gradient_bytes *= comm_.size();
  trial.update(
      {{"pause_seconds", save_pause_.count()}, {"gradient_bytes", gradient_bytes}, {"ended", core::wall_time()}});
  if (comm_.accelerator() != nullptr) trial["peak_gpu_bytes"] = comm_.accelerator()->peak_bytes();
  if (logger_) logger_->run().update_status([&](runs::Status& status) { status.trial = trial; });
  stop_reason_ = "the end of the trial";
}

}  // namespace gputrain::train
