#pragma once

#include "gputrain/cli/options.h"
#include "gputrain/train/trainer.h"

namespace gputrain::app {

/// What a training program learns: its data, model and loss, and the options that choose them.
class Task {
 public:
  virtual ~Task() = default;

  /// Without the Trainer's options, which `task_main` adds.
  virtual cli::Usage usage() const = 0;
  /// What the Trainer's options are unless the command line sets them. The help shows these.
  virtual TrainerOptions defaults() const { return {}; }
  /// Whether its model marks its blocks with `with_parameters`. Only then is there a --shard-parameters.
  virtual bool can_shard_parameters() const { return false; }
  /// Throws on each mistake that shows without a GPU and without reading the data. A real start calls it too.
  virtual void check(const cli::Arguments& arguments, const TrainerOptions& options) = 0;
  /// What only `--check` does, since the job may run on another machine.
  virtual void warn_before_job(const cli::Arguments& arguments) const = 0;
  /// Only a command line that trains is kept off a login node.
  virtual bool trains(const cli::Arguments& arguments) const = 0;
  /// Whether a signal to stop waits for the Trainer, so that one during start-up still ends with code 75.
  virtual bool holds_signals(const cli::Arguments& arguments) const { return trains(arguments); }
  /// Returns the exit code.
  virtual int run(Group& group, const cli::Arguments& arguments, TrainerOptions options) = 0;
};

/// The `main` of a training program, with --help, --version, --config and --check.
int task_main(Task& task, const std::vector<std::string>& line);

}  // namespace gputrain::app
