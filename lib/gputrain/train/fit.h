#pragma once

#include <optional>

#include "gputrain/core/stop_signals.h"
#include "gputrain/data/loader.h"
#include "gputrain/train/best_tracker.h"
#include "gputrain/train/checkpoint/checkpoint_writer.h"
#include "gputrain/train/checkpoint/training_state.h"
#include "gputrain/train/fit_sequence.h"
#include "gputrain/train/run_logger.h"

namespace gputrain::train {

/// The reason that goes with this Trainer's `request_stop`.
std::string stop_request_of(const Setup& setup);

/// One call of Trainer::fit. All ranks take the same path through it; only rank 0 touches the run directory.
class Fit {
 public:
  Fit(const Setup& setup, std::shared_ptr<const Dataset> training, std::shared_ptr<const Dataset> validation);

  Trainer::Result run();

 private:
  // In fit_start.cpp.
  /// Returns false if the fit must not start.
  bool resume();
  void agree_on_settings();
  Json find_checkpoint();
  void restore(const Json& found);
  std::int64_t count_steps() const;

  void train(Loader& loader);
  /// Adds to the remedy where the run can go back to, if its newest checkpoints are of no use.
  [[noreturn]] void explain_rewind(const NotFinite& failure);
  void train_step(Loader& loader);
  /// Returns false once the ranks have agreed to stop.
  bool vote();
  void save();
  /// Runs the program's callbacks, and finishes early if one asks for that on any rank.
  void run_callbacks(const std::function<void()>& callbacks);
  bool on_any_rank(bool holds_here);
  void finish_early(const std::string& reason, bool by_program);
  void run_trial(Loader& loader);
  Trainer::Result conclude(bool has_trained);

  // In fit_report.cpp.
  /// Writes this step's line of metrics, after validating if that is due. `written` is what an earlier attempt wrote.
  void report(const Json& written);
  Json training_line();
  /// Returns false if a stop cut it short.
  bool validate(Json& line);
  void follow_best(const Trainer::Metrics& metrics);

  bool at_epoch_end() const { return position_.offset == 0 || step_ == total_steps_; }
  /// Leaving aside the last step, which is always validated.
  bool is_validation_step() const {
    return options_.eval_every > 0 ? step_ % options_.eval_every == 0 : position_.offset == 0;
  }
  bool validates() const { return validation_ && (is_validation_step() || step_ == total_steps_); }
  FitSequence::Call call() const { return {setup_, settings_, planned_steps_}; }

  const Setup& setup_;
  const TrainerOptions& options_;
  comm::Communicator& comm_;
  comm::Channel& channel_;
  std::shared_ptr<const Dataset> training_;
  std::shared_ptr<const Dataset> validation_;
  Environment environment_ = Environment::current();
  /// One that came too late to stop the fit before.
  int earlier_signal_ = core::StopSignals::received();
  core::StopSignals signals_;
  Sampler sampler_;
  data::Transfer transfer_;
  Json settings_;
  BestTracker best_;
  FitPlace place_;
  std::optional<RunLogger> logger_;
  std::optional<Stepper> stepper_;
  std::optional<TrainingState> state_;
  std::optional<CheckpointWriter> writer_;
  std::optional<core::Periodic> sensors_;

  std::string run_directory_;
  std::int64_t step_ = 0;
  std::int64_t total_steps_ = 0;
  std::int64_t planned_steps_ = 0;
  Seconds save_pause_{};
  Position position_;
  Json resumed_line_;
  bool reported_ = true;
  bool save_requested_ = false;
  std::optional<std::string> stop_reason_;
  std::optional<std::string> finish_reason_;
  /// Validation draws random numbers, so an attempt that finds it done must still go through it.
  bool validation_is_random_ = false;
  bool has_step_callbacks_ = false;
  bool has_named_goal_ = false;
  core::Stopwatch since_step_;
  core::Stopwatch since_save_;
};

}  // namespace gputrain::train
