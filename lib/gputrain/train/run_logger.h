#pragma once

#include <atomic>
#include <optional>

#include "gputrain/comm/communicator.h"
#include "gputrain/core/environment.h"
#include "gputrain/core/periodic.h"
#include "gputrain/runs/checkpoints.h"
#include "gputrain/runs/tensorboard.h"
#include "gputrain/train/gpu_monitor.h"
#include "gputrain/train/trainer.h"
#include "gputrain/train/wandb_sender.h"

namespace gputrain::train {

/// Whether the options, the launcher or Slurm say which directory it is, so that it is the same in every attempt.
bool has_run_directory(const TrainerOptions& options, const Environment& environment);
Path choose_run_directory(const TrainerOptions& options, const Environment& environment);

/// Rank 0's side of the run directory and of the terminal. A thread of its own keeps the status fresh and looks for
/// reasons to stop, so that a slow file system never holds up a step.
class RunLogger {
 public:
  /// `fit` is a folder in the run's fits/, or empty for the top of `run`.
  RunLogger(Group& group, const TrainerOptions& options, const Environment& environment, const Path& run,
            std::string fit = "");
  RunLogger(const RunLogger&) = delete;
  RunLogger& operator=(const RunLogger&) = delete;
  ~RunLogger();

  /// Where the checkpoints and the metrics go.
  const runs::RunDirectory& run() const { return fit_; }

  /// Records the settings, says what is about to happen, and starts the thread. `total_steps` is 0 if unknown.
  void begin(const Json& settings, std::int64_t step, std::int64_t total_steps, std::int64_t checkpoint_bytes,
             std::optional<torch::Dtype> precision = std::nullopt);
  /// Cheap enough for every step.
  void at_step(std::int64_t step, Seconds took);
  /// Appends a line of metrics and prints it. `seconds` is the training time that it covers.
  void log(Json line, double seconds);
  /// For a fit that finishes early.
  void set_total_steps(std::int64_t steps) { total_steps_ = steps; }
  void end(runs::State state, const std::string& reason);

 private:
  void watch();
  void draw_progress() const;
  void announce(const Json& settings, std::optional<torch::Dtype> precision) const;
  /// Of the run, and of the fit if that has a directory of its own.
  void update_progress(const std::function<void(runs::Status&)>& change) const;

  comm::Communicator& ranks_;
  const TrainerOptions& options_;
  comm::Channel& channel_;
  const Environment& environment_;
  /// Then the launcher has the last word on the state, and keeps the clocks.
  bool has_launcher_;
  runs::RunDirectory run_;
  std::string fit_name_;
  runs::RunDirectory fit_;
  std::optional<core::FileLock> lock_;
  std::optional<core::FileLock> fit_lock_;
  std::optional<double> deadline_;
  int columns_ = 0;
  std::atomic<std::int64_t> total_steps_{0};
  std::atomic<std::int64_t> step_{0};
  std::atomic<double> step_seconds_{0};
  core::Stopwatch since_status_;
  std::optional<core::Stopwatch> printed_;
  GpuMonitor gpus_;
  runs::TensorBoardExport charts_;
  std::optional<WandbSender> wandb_;
  std::optional<core::Periodic> thread_;
};

}  // namespace gputrain::train
