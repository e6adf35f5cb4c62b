#pragma once

#include <optional>

#include "gputrain/core/stop_signals.h"
#include "gputrain/train/checkpoint/checkpoint_writer.h"
#include "gputrain/train/own_loop/loop_state.h"
#include "gputrain/train/own_loop/loop_trial.h"
#include "gputrain/train/run_logger.h"

namespace gputrain::train {

/// What stands behind a Run. All ranks take the same path through it; only rank 0 touches the run directory.
class Loop {
 public:
  Loop(Group& group, std::vector<Run::Object> objects, const RunOptions& options);
  Loop(const Loop&) = delete;
  Loop& operator=(const Loop&) = delete;
  ~Loop();

  void resume();
  bool next_step();
  /// On rank 0.
  void log(const std::string& name, double value);
  int finish();

  std::int64_t step() const { return step_; }
  const Path& directory() const { return directory_; }

 private:
  enum class Phase { starting, before_loop, in_step, finished, stopped };

  Json find_checkpoint();
  void enter_loop();
  /// Ends the run too, if it is the last step or the ranks have agreed to stop.
  void end_step(bool is_left);
  std::optional<std::string> vote();
  void agree_to_leave();
  void save(bool is_left);
  void record_trial();
  /// Without a reason to stop, the run is finished.
  void conclude(std::optional<std::string> stop_reason);

  bool is_at_limit() const { return options_.max_steps > 0 && step_ >= options_.max_steps; }

  Group& group_;
  comm::Channel& channel_;
  /// The options in the form that the logger reads.
  TrainerOptions options_;
  Environment environment_ = Environment::current();
  std::optional<core::StopSignals> signals_{std::in_place};
  LoopState state_;
  Json settings_;
  std::optional<RunLogger> logger_;
  std::optional<CheckpointWriter> writer_;
  std::optional<core::Periodic> sensors_;
  std::optional<LoopTrial> trial_;
  std::optional<UnsavedTraining> unsaved_;

  Phase phase_ = Phase::starting;
  Path directory_;
  /// The checkpoint that this attempt has started from, and what `save` wrote into its manifest.
  runs::Checkpoint resumed_;
  Json record_ = Json::object();
  std::int64_t step_ = 0;
  Json line_ = Json::object();
  std::optional<runs::Losses> losses_;
  std::int64_t loss_count_ = 0;
  bool save_requested_ = false;
  core::Stopwatch since_step_;
  core::Stopwatch since_line_;
  core::Stopwatch since_save_;
};

}  // namespace gputrain::train
