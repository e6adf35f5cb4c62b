#include "gputrain/train/own_loop/loop_options.h"

#include "gputrain/core/error.h"

namespace gputrain::train {

std::optional<TrainerOptions>& command_line_options() {
  static std::optional<TrainerOptions> options;
  return options;
}

std::set<std::filesystem::path>& directories_of_runs() {
  static std::set<std::filesystem::path> directories;
  return directories;
}

TrainerOptions loop_options(const RunOptions& options) {
  if (options.max_steps < 0 || options.checkpoint_steps < 0 || !(options.checkpoint_seconds >= 0))
    throw InputError("RunOptions::max_steps, checkpoint_steps or checkpoint_seconds is out of range",
                     "it must be 0 or more");
  if (options.keep_checkpoints < 2)
    throw InputError("RunOptions::keep_checkpoints is out of range", "it must be at least 2");

  const std::optional<TrainerOptions>& line = command_line_options();
  const auto chosen = [&]<typename Value>(Value RunOptions::* own, Value TrainerOptions::* given) {
    return line && options.*own == RunOptions().*own ? *line.*given : options.*own;
  };
  TrainerOptions merged = {
      .max_steps = chosen(&RunOptions::max_steps, &TrainerOptions::max_steps),
      .batch_size = 0,
      .run_dir = chosen(&RunOptions::run_dir, &TrainerOptions::run_dir),
      .checkpoint_steps = chosen(&RunOptions::checkpoint_steps, &TrainerOptions::checkpoint_steps),
      .checkpoint_seconds = chosen(&RunOptions::checkpoint_seconds, &TrainerOptions::checkpoint_seconds),
      .keep_checkpoints = chosen(&RunOptions::keep_checkpoints, &TrainerOptions::keep_checkpoints),
      .deadline = chosen(&RunOptions::deadline, &TrainerOptions::deadline),
      .settings = options.settings};
  if (!line) return merged;
  merged.settings.insert(line->settings.begin(), line->settings.end());
  merged.settings.insert({{"seed", std::to_string(line->seed)}, {"batch-size", std::to_string(line->batch_size)}});
  merged.accept_change = line->accept_change;
  return merged;
}

}  // namespace gputrain::train
